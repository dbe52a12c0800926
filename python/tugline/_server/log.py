"""The server's lines on standard error."""

import sys
from contextlib import suppress


def say(message: str) -> None:
    # A log that nobody reads any more must not end the server.
    with suppress(OSError):
        print(f"tugline: {message}", file=sys.stderr, flush=True)
