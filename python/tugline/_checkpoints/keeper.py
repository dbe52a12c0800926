"""Writes the periodic checkpoints that a `Recovery` asks for."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from tugline._checkpoints.checkpoint import Checkpoints, Saving
from tugline._checkpoints.history import History
from tugline._checkpoints.journal import JournaledStages, Mark
from tugline._checkpoints.recovery import Recovery
from tugline._errors import NodeError


class _Writer(threading.Thread):
    def __init__(self, saving: Saving, mark: Mark, history: History) -> None:
        super().__init__(name="tugline checkpoint")
        self.saving, self.mark, self.folder = saving, mark, history.folder_of(mark.steps_done)
        self.failure: BaseException | None = None
        self._history = history

    def run(self) -> None:
        try:
            self._history.add(self.mark.steps_done, self.saving.write)
        except BaseException as error:
            self.failure = error


class Keeper:
    """Saves when a checkpoint is due, and shortens the journal once that is on the disk."""

    def __init__(
        self,
        recovery: Recovery,
        history: History,
        checkpoints: Checkpoints,
        stages: JournaledStages,
    ) -> None:
        self.history = history
        # A job file's loop has more to save, and so says itself when a step is over.
        self.extra: Callable[[], Any] = lambda: None
        self.is_automatic = True
        self._recovery, self._checkpoints, self.stages = recovery, checkpoints, stages
        self._writer: _Writer | None = None
        self._failure: BaseException | None = None
        self._is_overdue = self._is_put_off = False
        self.saved_step = 0
        stages.keeper = weakref.proxy(self)

    def before_step(self) -> None:
        """Raises what has kept the last checkpoint from the disk."""
        if self._writer is not None and not self._writer.is_alive():
            self.settle()
        self._raise_failure()

    def after_step(self, is_skipped: bool = False) -> None:
        """While steps are not finite, the checkpoints from before stay as they are."""
        self._is_put_off |= self.stages.steps_done % self._recovery.every == 0
        if not is_skipped and (self._is_overdue or self._is_put_off):
            self._is_put_off = False
            self._begin()

    def save_now(self) -> None:
        # On this thread, since Python starts no other once it exits.
        self._begin(waits=True)
        while self._is_overdue:
            self._begin(waits=True)
        self._raise_failure()

    def finish(self) -> None:
        self.settle()
        if self.saved_step != self.stages.steps_done:
            self._failure = None
            self.save_now()

    def forget_all(self) -> None:
        """Another checkpoint is being loaded."""
        self.stages.forget_all()
        self.saved_step = -1

    def settle(self) -> None:
        """Waits for the checkpoint that is being written."""
        if (writer := self._writer) is None:
            return
        if writer.ident is not None:
            writer.join()
        self.stages.writers = []
        self._writer, self._is_overdue = None, isinstance(writer.failure, NodeError)
        if writer.failure is None:
            self.stages.rebase(writer.mark, writer.saving.refill_from(writer.folder))
            self.saved_step = writer.mark.steps_done
        elif not self._is_overdue:
            self._failure = writer.failure

    def _begin(self, waits: bool = False) -> None:
        self.settle()
        saving = Saving(self._checkpoints, self.extra(), snapshots=True)
        self._writer = _Writer(saving, self.stages.mark(), self.history)
        self._is_overdue = False
        if waits:
            self._writer.run()
            self.settle()
        else:
            self._writer.start()
            self.stages.writers = [self._writer]

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
