"""The locking, closing and fork handling that all Python handles on a job share.

A forked child has none of a job's threads or sockets. Its copy of a handle counts as closed, though
nothing was ended, saved or written back.
"""

import itertools
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from tugline._base.errors import ConfigError
from tugline._cluster.torch_threads import prepare_torch_for_forks

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Node:
    rank: int
    host: str
    pid: int


class JobLock:
    """Lets one call at a time into a job. Other threads wait; a signal handler gets an error."""

    def __init__(self, *, delays_forks: bool = False) -> None:
        """With `delays_forks`, a fork waits for the call in progress, so the job is idle."""
        self._lock = threading.RLock()
        self._is_taken = False
        self._delays_forks = delays_forks
        # Whether the job belongs to a process from which this one was forked.
        self.is_inherited = False
        _job_locks[next(_serial_numbers)] = self

    def check_process(self, subject: str) -> None:
        """Raises a ConfigError in a forked child, which cannot use the job."""
        if self.is_inherited:
            raise ConfigError(
                f"the {subject} cannot be used in a forked process, such as a DataLoader's worker; "
                "use it in the process that opened it, or open one after the fork"
            )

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
        # A child that was forked within the block has a new lock.
        if self._is_taken:
            self._is_taken = False
            self._lock.release()

    def _inherit(self) -> None:
        self._lock, self._is_taken, self.is_inherited = threading.RLock(), False, True


class _Closable(Protocol):
    def close(self) -> None: ...


class _Job(Protocol):
    def begin_trace(self, path: bytes, /) -> None: ...
    def end_trace(self) -> None: ...


_closers: list["weakref.finalize[..., Any]"] = []
_serial_numbers = itertools.count()
# These are in creation order, so that threads that fork at once lock them in the same order.
_job_locks: "weakref.WeakValueDictionary[int, JobLock]" = weakref.WeakValueDictionary()
# The locks that each forking thread holds.
_held_for_forks: dict[int, ExitStack] = {}


def _before_fork() -> None:
    held = _held_for_forks[threading.get_ident()] = ExitStack()
    for reference in _job_locks.valuerefs():
        if (job_lock := reference()) is not None and job_lock._delays_forks:
            held.enter_context(job_lock._lock)


def _after_fork_in_parent() -> None:
    _held_for_forks.pop(threading.get_ident()).close()


def _after_fork_in_child() -> None:
    _held_for_forks.clear()
    for closer in _closers:
        closer.detach()
    for job_lock in _job_locks.values():
        job_lock._inherit()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
prepare_torch_for_forks()


def closer_of(owner: object, job: _Closable, job_lock: JobLock) -> "weakref.finalize[..., Any]":
    """Returns a finalizer for the job. It also runs at exit, while Python still serves threads."""

    def close() -> None:
        # A child's garbage collector may run before the fork handler has detached the finalizers.
        if os.getpid() == process:
            with job_lock:
                job.close()

    process, closer = os.getpid(), weakref.finalize(owner, close)
    _closers[:] = [*(each for each in _closers if each.alive), closer]
    return closer


def close_all() -> None:
    for closer in list(_closers):
        closer()


@contextmanager
def tracing(job: _Job, job_lock: JobLock, path: StrPath) -> Iterator[None]:
    with job_lock:
        job_lock.check_process("job")
        job.begin_trace(os.fsencode(path))
    try:
        yield
    finally:
        with job_lock:
            if not job_lock.is_inherited:
                job.end_trace()


@contextmanager
def deferring_interrupt() -> Iterator[None]:
    """Defers the first Ctrl-C until the block ends. A second one is not deferred."""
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
