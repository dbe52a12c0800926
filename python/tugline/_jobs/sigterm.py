"""What SIGTERM does to a job that has checkpoints."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tugline._base.errors import Error

# As a shell reports that signal.
TERMINATED_STATUS = 128 + signal.SIGTERM

# Shares of the grace period. The step under way has the first, and the save the rest.
_SHARE_FOR_THE_STEP = 0.2
_SHARE_FOR_ALL = 0.9


class TerminatedError(Error):
    """SIGTERM has ended the job, which has saved."""


class _OutOfTime(KeyboardInterrupt):
    """A step is undone by it, as it is by Ctrl-C."""


class Sigterm:
    """It ends the job at once, unless it is held because there is work to save."""

    def __init__(self, is_held: bool = False) -> None:
        self.has_come = False
        self._is_held = is_held
        self._grace = 0.0
        self._process = os.getpid()
        self._is_late = self._may_give_up = False
        self._is_over = threading.Event()

    @contextmanager
    def handled(self, grace: float) -> Iterator[None]:
        """The process ends within `grace` seconds of the signal, before it would be killed."""
        self._grace = grace
        on_interrupt = signal.getsignal(signal.SIGINT)

        # That signal is the one that waits where the work must not be left half done.
        def interrupt(number: int, frame: FrameType | None) -> None:
            if self._is_late:
                self._give_up_if_allowed()
            elif callable(on_interrupt):
                on_interrupt(number, frame)

        before = signal.signal(signal.SIGTERM, self._hear)
        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            self._is_over.set()
            signal.signal(signal.SIGTERM, before)
            signal.signal(signal.SIGINT, on_interrupt)

    @contextmanager
    def given_up_if_late(self) -> Iterator[None]:
        """For the work before the save, which must leave time for that."""
        try:
            try:
                self._may_give_up = True
                yield
            finally:
                self._may_give_up = False
        except _OutOfTime:
            pass

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        self._is_held = False
        if self.has_come:
            # A second signal must not cut the way out short.
            self.hold()
            raise TerminatedError("stopped by SIGTERM; run it again to go on")

    def _hear(self, *_: object) -> None:
        if os.getpid() != self._process:
            # A forked child has nothing to save, and Pool.terminate waits for it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        if not self.has_come:
            threading.Thread(target=self._keep_time, daemon=True).start()
        self.has_come = True
        # A DataLoader's workers have had it too, and its handler would raise during the last save.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._is_held:
            self.release()

    def _give_up_if_allowed(self) -> None:
        if self._may_give_up:
            self._may_give_up = False
            raise _OutOfTime

    def _keep_time(self) -> None:
        if self._is_over.wait(self._grace * _SHARE_FOR_THE_STEP):
            return
        self._is_late = True
        if self._may_give_up:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        if self._is_over.wait(self._grace * (_SHARE_FOR_ALL - _SHARE_FOR_THE_STEP)):
            return
        news = (
            f"tugline: stopped by SIGTERM, too late to save in the {self._grace:g} s that grace in "
            "[checkpoint] allows; run it again to go on from the last whole checkpoint\n"
        )
        os.write(2, news.encode())
        # Like a kill, it leaves every folder whole, and the nodes end with this process.
        os._exit(TERMINATED_STATUS)
