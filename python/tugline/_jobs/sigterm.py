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

# The deadlines for the current step and for the save, as fractions of the grace period.
_STEP_DEADLINE = 0.2
_SAVE_DEADLINE = 0.9


class TerminatedError(Error):
    """SIGTERM has ended the job, which has saved."""


class _OutOfTime(KeyboardInterrupt):
    """Undoes a step, as Ctrl-C does."""


class Sigterm:
    """Handles SIGTERM: the job ends at once, unless `hold` says that there is work to save."""

    def __init__(self, is_held: bool = False) -> None:
        self.was_received = False
        self._is_held = is_held
        self._grace = 0.0
        self._process = os.getpid()
        self._is_late = self._may_abandon = False
        self._is_over = threading.Event()

    @contextmanager
    def handled(self, grace: float) -> Iterator[None]:
        """The process ends within `grace` seconds of the signal, before it would be killed."""
        self._grace = grace
        on_interrupt = signal.getsignal(signal.SIGINT)

        # The deadline uses SIGINT, because critical sections already defer that signal.
        def interrupt(number: int, frame: FrameType | None) -> None:
            if self._is_late:
                self._abandon_if_allowed()
            elif callable(on_interrupt):
                on_interrupt(number, frame)

        before = signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            self._is_over.set()
            signal.signal(signal.SIGTERM, before)
            signal.signal(signal.SIGINT, on_interrupt)

    @contextmanager
    def abandoned_if_late(self) -> Iterator[None]:
        """Abandons the block at the step's deadline, to leave time for the save."""
        try:
            try:
                self._may_abandon = True
                yield
            finally:
                self._may_abandon = False
        except _OutOfTime:
            pass

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        self._is_held = False
        if self.was_received:
            # A second signal must not interrupt the shutdown.
            self.hold()
            raise TerminatedError("stopped by SIGTERM; run it again to go on")

    def _on_sigterm(self, *_: object) -> None:
        if os.getpid() != self._process:
            # A forked child has nothing to save, and Pool.terminate waits for it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        if not self.was_received:
            threading.Thread(target=self._enforce_deadline, daemon=True).start()
        self.was_received = True
        # A DataLoader's workers got it too, and its SIGCHLD handler would raise during the save.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._is_held:
            self.release()

    def _abandon_if_allowed(self) -> None:
        if self._may_abandon:
            self._may_abandon = False
            raise _OutOfTime

    def _enforce_deadline(self) -> None:
        if self._is_over.wait(self._grace * _STEP_DEADLINE):
            return
        self._is_late = True
        if self._may_abandon:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        if self._is_over.wait(self._grace * (_SAVE_DEADLINE - _STEP_DEADLINE)):
            return
        message = (
            f"tugline: stopped by SIGTERM, too late to save in the {self._grace:g} s that grace in "
            "[checkpoint] allows; run it again to go on from the last whole checkpoint\n"
        )
        os.write(2, message.encode())
        # Like a kill, it leaves every folder whole, and the nodes end with this process.
        os._exit(TERMINATED_STATUS)
