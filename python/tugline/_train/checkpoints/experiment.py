"""What a `Recovery` saves beside the pipeline's own state, and what it checks when it resumes."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tugline._base.errors import CheckpointError
from tugline._train.checkpoints.checkpoint import Checkpoints, encoded, tree_in
from tugline._train.checkpoints.folder import Checkpoint
from tugline._train.checkpoints.identity import (
    describe,
    differences,
    how_to_accept,
    other_experiment,
)
from tugline._train.checkpoints.loop_state import LoopState
from tugline._train.checkpoints.schedule import Schedule, Schedules
from tugline._train.recovery import Recovery


class Experiment:
    def __init__(
        self,
        recovery: Recovery,
        checkpoints: Checkpoints,
        loss_fn: object,
        job_args: Mapping[str, Any] | None,
    ) -> None:
        """Only a job file has `job_args`."""
        self._recovery, self._checkpoints = recovery, checkpoints
        self._is_job = job_args is not None
        model = checkpoints.model
        self._describe = partial(describe, model, loss_fn, job_args)
        self._identities = [self._describe()]
        self._schedules = Schedules(checkpoints.optimizer)
        # The model and the optimisers are always saved.
        saved = set(map(id, [model, *checkpoints.optimizer.sources]))
        objects = {name: x for name, x in (recovery.state or {}).items() if id(x) not in saved}
        self.loop = LoopState(objects, lambda: checkpoints.stages.steps_done)
        self._has_begun = False
        # This has the resumed checkpoint for each schedule that the script must still fast-forward.
        self._pending: dict[Schedule, Path] = {}

    def record(self) -> dict[str, Any]:
        return {"identity": self._identities, "schedule": self._schedules.record()}

    def note_changes(self) -> bool:
        """Returns whether training has changed the description, as a dropout schedule does.

        The same objects may be used for another pipeline, so both descriptions stay valid.
        """
        now = self._describe()
        is_new = now not in self._identities
        self._identities = self._identities + [now] * is_new
        return is_new

    def resume(self, saved: Checkpoint) -> list[str]:
        """Loads the checkpoint, and returns remarks for the user."""
        changes = differences(saved.contents.get("identity", []), self._identities[0])
        if changes and not self._recovery.accept_changes:
            raise other_experiment(saved.folder, changes, self._is_job)
        states, objects = tree_in(saved, "state") or {}, self.loop.objects
        scheduled = self._schedules.resume(saved.contents.get("schedule"), tree_in(saved, "groups"))
        self._checkpoints.load(saved, None)
        optimizer = self._checkpoints.optimizer
        optimizer.mark_stepped()
        self.loop.restore(states, saved.folder)
        restored = [each for name, each in objects.items() if name in states]
        parts = optimizer.members, self._schedules.members, scheduled
        for member, schedule, groups in zip(*parts, strict=True):
            # Otherwise the script steps its scheduler up to here, which needs the first values.
            if self._is_job or schedule.is_taken_up_by(restored):
                member.update_groups(groups)
            elif not self._recovery.accept_changes:
                self._pending[schedule] = saved.folder
        return [
            *([f"it has changed: {changes}"] if changes else []),
            *(f"it has nothing for state[{name!r}]" for name in objects if name not in states),
            *(f"its state[{name!r}] is not used" for name in states if name not in objects),
        ]

    def load(self, saved: Checkpoint, begin: Callable[[], None]) -> None:
        """Loads a checkpoint that the caller chose, which may therefore be of any experiment."""
        groups = tree_in(saved, "groups")
        self._checkpoints.load(saved, groups, begin)
        self._schedules.resume(saved.contents.get("schedule"), groups)
        self._has_begun, self._pending = False, {}
        self.loop.restore(tree_in(saved, "state") or {}, saved.folder)

    def before_step(self) -> None:
        if self._has_begun:
            return
        schedules = self._schedules.members
        for index, schedule in enumerate(schedules):
            schedule.find_schedulers()
            if schedule not in self._pending or not (sign := schedule.sign_of_starting_over()):
                continue
            which = f"the schedule of optimizer[{index}]" if len(schedules) > 1 else "its schedule"
            raise CheckpointError(
                f"the pipeline has resumed from {self._pending[schedule]}, but {which} has "
                f"started over: {sign}. Step the scheduler pipe.steps_done times before the first "
                'step, and have later checkpoints hold it with Recovery(state={"scheduler": '
                f"scheduler}}); or {how_to_accept(self._is_job)} to go on like this"
            )
        # State that cannot be saved should fail now, not at the first checkpoint.
        for name, (state, _) in self.loop.states().items():
            encoded(state, f"state[{name!r}]", lambda path, _: path)
        for schedule in schedules:
            schedule.begin()
        self._has_begun, self._pending = True, {}
