"""Pauses Python's cycle collector during a capture."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The thread that has paused the collector, if one has.
_pausing_thread: int | None = None


@contextmanager
def collector_paused() -> Iterator[None]:
    """A capture makes many small objects and keeps nearly all. They would set off full collections,
    each of which walks every object of the process and frees next to nothing.
    """
    global _pausing_thread
    if not gc.isenabled():
        yield
        return
    try:
        _pausing_thread = threading.get_ident()
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _pausing_thread
    _pausing_thread = None
    gc.enable()


def _end_other_threads_pause() -> None:
    """A forked child lacks the thread that would resume the collector."""
    if _pausing_thread not in (None, threading.get_ident()):
        _resume()


os.register_at_fork(after_in_child=_end_other_threads_pause)
