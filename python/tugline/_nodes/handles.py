"""What a Pipeline and a FleetExecutor share: both drive a job of ranks."""

import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from tugline._errors import ConfigError

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Node:
    rank: int
    host: str
    pid: int


class Turn:
    """Lets one call at a time into a job. Other threads wait; a signal handler cannot."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_taken = False

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._is_taken:
            self._lock.release()
            raise ConfigError(
                "tugline was called from a signal handler or a hook while it was busy; set a "
                "flag there, and call it between steps"
            )
        self._is_taken = True

    def __exit__(self, *_: object) -> None:
        self._is_taken = False
        self._lock.release()


class _Closable(Protocol):
    def close(self) -> None: ...


class _Job(Protocol):
    def begin_trace(self, path: bytes, /) -> None: ...
    def end_trace(self) -> None: ...


_closers: list["weakref.finalize[..., Any]"] = []


def closer_of(owner: object, job: _Closable, turn: Turn) -> "weakref.finalize[..., Any]":
    """It also runs at exit, while Python can still serve the threads that are being ended."""

    def close() -> None:
        with turn:
            job.close()

    _closers[:] = [closer for closer in _closers if closer.alive]
    _closers.append(weakref.finalize(owner, close))
    return _closers[-1]


def close_all() -> None:
    for closer in list(_closers):
        closer()


@contextmanager
def tracing(job: _Job, turn: Turn, path: StrPath) -> Iterator[None]:
    with turn:
        job.begin_trace(os.fsencode(path))
    try:
        yield
    finally:
        with turn:
            job.end_trace()


@contextmanager
def first_interrupt_held() -> Iterator[None]:
    """For what must not be left half done. A second Ctrl-C is not held."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[tuple[Any, ...]] = []

    def hold(*arguments: Any) -> None:
        held.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in held:
            handler(*arguments)
