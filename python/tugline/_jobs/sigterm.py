"""What SIGTERM does to a job that has checkpoints."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tugline._errors import Error


class TerminatedError(Error):
    """SIGTERM has ended the job, which has saved."""


class Sigterm:
    """It ends the job at once, unless it is held because there is work to save."""

    def __init__(self, is_held: bool = False) -> None:
        self.has_come = False
        self._is_held = is_held

    @contextmanager
    def handled(self) -> Iterator[None]:
        before = signal.signal(signal.SIGTERM, self._hear)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        self._is_held = False
        if self.has_come:
            # A second signal must not cut the way out short.
            self.hold()
            raise TerminatedError("stopped by SIGTERM; run it again to go on")

    def _hear(self, *_: object) -> None:
        self.has_come = True
        # A DataLoader's workers have had it too, and its handler would raise during the last save.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._is_held:
            self.release()
