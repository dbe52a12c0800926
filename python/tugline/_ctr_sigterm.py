"""What SIGTERM does to a click-through job that has checkpoints."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tugline._job_checkpoints import TerminatedError


class Sigterm:
    """It ends the job at once, unless it is held because there is work to save."""

    def __init__(self) -> None:
        self.has_come = False
        self._is_held = False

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
        if not self._is_held:
            self.release()
