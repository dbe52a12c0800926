"""Writes the periodic checkpoints that a `Recovery` asks for, and resumes from them."""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tugline._base.errors import NodeError
from tugline._sparse.embedding import tables_in
from tugline._train.checkpoints.checkpoint import Checkpoints, PendingSave
from tugline._train.checkpoints.experiment import Experiment
from tugline._train.checkpoints.folder import Checkpoint
from tugline._train.checkpoints.history import History
from tugline._train.checkpoints.journal import JournaledStages, Mark
from tugline._train.recovery import Recovery


class _Writer(threading.Thread):
    def __init__(self, saving: PendingSave, mark: Mark, history: History) -> None:
        super().__init__(name="tugline checkpoint")
        self.saving, self.mark, self.folder = saving, mark, history.folder_of(mark.steps_done)
        self.failure: BaseException | None = None
        self._history = history

    def run(self) -> None:
        try:
            self._history.add(self.mark.steps_done, self.saving.write)
        except BaseException as error:
            self.failure = error
        finally:
            self.saving.tables_are_free.set()


class CheckpointManager:
    """Saves when a checkpoint is due, and truncates the journal once that is on disk."""

    def __init__(
        self,
        recovery: Recovery,
        history: History,
        experiment: Experiment,
        checkpoints: Checkpoints,
        stages: JournaledStages,
    ) -> None:
        self.history, self.stages = history, stages
        # A job file's loop has more to save, so it calls `after_step` itself.
        self.extra: Callable[[], Any] = lambda: None
        self.is_automatic = True
        self._every, self._experiment, self._checkpoints = recovery.every, experiment, checkpoints
        self._writer: _Writer | None = None
        self._failure: BaseException | None = None
        self._is_overdue = self._is_due = self._may_begin = False
        self._saved_step, self._has_stepped = 0, False
        self._tables = list(tables_in(checkpoints.model).values())
        for table in self._tables:
            table._enable_recovery(recovery.restarts)
        stages.manager = weakref.proxy(self)

    def resume(self, saved: Checkpoint) -> str:
        """Returns a message for the user."""
        self.stages.retrying(lambda: self._checkpoints.verify(saved))
        remarks = self._experiment.resume(saved)
        self._saved_step = self.stages.steps_done
        return "; ".join([f"resuming after step {self._saved_step}, from {saved.folder}", *remarks])

    def load(self, saved: Checkpoint) -> None:
        """Loads a checkpoint. No checkpoint is saved or removed unless a step follows."""
        self.wait()
        self.stages.retrying(lambda: self._checkpoints.verify(saved))
        self._experiment.load(saved, begin=self.stages.forget_all)
        self._is_overdue = self._is_due = self._may_begin = self._has_stepped = False
        self._saved_step = self.stages.steps_done

    def before_step(self) -> None:
        """Raises the error of the last background save, if it failed."""
        if self._writer is not None and not self._writer.is_alive():
            self.wait()
        self._raise_failure()
        self._experiment.before_step()
        if self._may_begin:
            self._checkpoints.state.refresh()
            self._begin()
        self._wait_for_tables()

    def after_step(self, is_skipped: bool = False) -> None:
        """No checkpoint is saved or removed while steps are not finite."""
        self._experiment.loop.after_step()
        self._has_stepped = True
        self._is_due |= self.stages.steps_done % self._every == 0
        self._may_begin = not is_skipped and (self._is_overdue or self._is_due)
        # With such objects the save waits for the next step, so the caller can step its scheduler.
        if self._may_begin and not self._experiment.loop.objects:
            self._begin()
            self._wait_for_tables()

    def saving(self, extra: Any, snapshots: bool) -> PendingSave:
        self.wait()
        experiment = self._experiment
        return PendingSave(
            self._checkpoints, extra, snapshots, experiment.record(), experiment.loop.states()
        )

    def save(self, folder: Path, extra: Any) -> None:
        self.stages.retrying(lambda: self.saving(extra, snapshots=False).write(folder))

    def save_now(self) -> None:
        # This saves on the calling thread, since Python starts no thread at exit.
        self._begin(waits=True)
        while self._is_overdue:
            self._begin(waits=True)
        self._raise_failure()

    def finish(self) -> None:
        self.wait()
        has_changed = self._has_stepped and self._experiment.note_changes()
        if has_changed or self._saved_step != self.stages.steps_done:
            self._failure = None
            self.save_now()

    def wait(self) -> None:
        """Waits for the checkpoint that is being written."""
        if (writer := self._writer) is None:
            return
        if writer.ident is not None:
            writer.join()
        self.stages.writers = []
        self._writer, self._is_overdue = None, isinstance(writer.failure, NodeError)
        if writer.failure is None:
            self.stages.rebase(writer.mark, writer.saving.refill_from(writer.folder))
            self._saved_step = writer.mark.steps_done
        elif not self._is_overdue:
            self._failure = writer.failure

    def close(self) -> None:
        for table in self._tables:
            table._enable_recovery(0)
        self._experiment.loop.close()
        self.history.close()

    def _begin(self, waits: bool = False) -> None:
        self._is_due = self._may_begin = False
        saving = self.saving(self.extra(), snapshots=True)
        self._writer = _Writer(saving, self.stages.mark(), self.history)
        self._is_overdue = False
        if waits:
            self._writer.run()
            self.wait()
        else:
            self._writer.start()
            self.stages.writers = [self._writer]

    def _wait_for_tables(self) -> None:
        """A table has no snapshot, so no step may change it before it is written."""
        if self._writer is not None and self._writer.ident is not None:
            self._writer.saving.tables_are_free.wait()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
