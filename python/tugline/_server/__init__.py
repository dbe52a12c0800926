"""The HTTP server of `tugline serve`. All but `options` needs the extra `serve`."""
