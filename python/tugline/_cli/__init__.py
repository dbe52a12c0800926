"""The `tugline` command."""
