"""What a `Recovery` saves beside the pipeline's own state, and what it checks when it resumes."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from tugline._base.errors import CheckpointError
from tugline._base.torch_private import mark_stepped
from tugline._train.checkpoints.checkpoint import Checkpoints, encoded, tree_in
from tugline._train.checkpoints.folder import Checkpoint
from tugline._train.checkpoints.identity import (
    describe,
    differences,
    how_to_accept,
    other_experiment,
)
from tugline._train.checkpoints.loop_state import LoopState
from tugline._train.checkpoints.schedule import Schedule
from tugline._train.recovery import Recovery


class Experiment:
    def __init__(
        self,
        recovery: Recovery,
        checkpoints: Checkpoints,
        loss_fn: object,
        optimizer: Optimizer,
        job_args: Mapping[str, Any] | None,
    ) -> None:
        """Only a job file has `job_args`."""
        self._recovery, self._checkpoints = recovery, checkpoints
        self._is_job = job_args is not None
        model = checkpoints.model
        self._describe = partial(describe, model, loss_fn, job_args)
        self._identities = [self._describe()]
        self._schedule = Schedule(optimizer)
        # These two are saved in any case.
        given = (recovery.state or {}).items()
        objects = {
            name: each for name, each in given if each is not model and each is not optimizer
        }
        self.loop = LoopState(objects, lambda: checkpoints.stages.steps_done)
        self._has_begun = False
        # The checkpoint whose schedule is left for the script to take up.
        self._pending: Path | None = None

    def record(self) -> dict[str, Any]:
        return {"identity": self._identities, "schedule": self._schedule.record()}

    def note_changes(self) -> bool:
        """Whether training has changed its description, as a schedule of dropout does.

        The same objects may be opened again, and so both descriptions count.
        """
        now = self._describe()
        is_new = now not in self._identities
        self._identities = self._identities + [now] * is_new
        return is_new

    def resume(self, saved: Checkpoint) -> list[str]:
        """Returns what the user should know of it."""
        changes = differences(saved.contents.get("identity", []), self._identities[0])
        if changes and not self._recovery.accept_changes:
            raise other_experiment(saved.folder, changes, self._is_job)
        states, objects = tree_in(saved, "state") or {}, self.loop.objects
        scheduled = self._schedule.resume(saved.contents.get("schedule"), tree_in(saved, "groups"))
        self._checkpoints.load(saved, None)
        mark_stepped(self._checkpoints.optimizer.source)
        self.loop.restore(states, saved.folder)
        restored = [each for name, each in objects.items() if name in states]
        # Otherwise the script steps its scheduler up to here, which needs the first values.
        if self._is_job or self._schedule.is_taken_up_by(restored):
            self._checkpoints.optimizer.update_groups(scheduled)
        elif not self._recovery.accept_changes:
            self._pending = saved.folder
        return [
            *([f"it has changed: {changes}"] if changes else []),
            *(f"it has nothing for state[{name!r}]" for name in objects if name not in states),
            *(f"its state[{name!r}] is not used" for name in states if name not in objects),
        ]

    def load(self, saved: Checkpoint, begin: Callable[[], None]) -> None:
        """The caller has asked for this one, so it may be of any experiment."""
        groups = tree_in(saved, "groups")
        self._checkpoints.load(saved, groups, begin)
        self._schedule.resume(saved.contents.get("schedule"), groups)
        self._has_begun, self._pending = False, None
        self.loop.restore(tree_in(saved, "state") or {}, saved.folder)

    def before_step(self) -> None:
        if self._has_begun:
            return
        self._schedule.find_schedulers()
        if self._pending is not None and (sign := self._schedule.sign_of_starting_over()):
            raise CheckpointError(
                f"the pipeline has resumed from {self._pending}, but its schedule has "
                f"started over: {sign}. Step the scheduler pipe.steps_done times before the first "
                'step, and have later checkpoints hold it with Recovery(state={"scheduler": '
                f"scheduler}}); or {how_to_accept(self._is_job)} to go on like this"
            )
        # What no checkpoint can hold must not come to light only at the first of them.
        for name, (state, _) in self.loop.states().items():
            encoded(state, f"state[{name!r}]", lambda path, _: path)
        self._schedule.begin()
        self._has_begun, self._pending = True, None
