"""Reads click logs, in every format, as examples."""
