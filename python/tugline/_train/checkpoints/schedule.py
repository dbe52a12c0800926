"""Follows the hyperparameters that a script changes as it trains, so that a resume keeps them."""

import gc
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tugline._graphs.optimizer import StageOptimizer

Groups = list[dict[str, Any]]
Numbers = list[dict[str, list[float]]]


class Schedule:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        # The values at the first step of the experiment, which may have been in an earlier run.
        self._first: Numbers = [{} for _ in optimizer.param_groups]
        # The attributes of the optimiser's schedulers.
        self._schedulers: list[dict[str, Any]] = []
        self._scheduler_steps = 0

    def record(self) -> dict[str, Any]:
        """Returns what a checkpoint stores of the schedule."""
        return {"first": self._first, "scheduler_steps": max(self._scheduler_steps, self._steps())}

    def resume(self, record: dict[str, Any] | None, groups: Groups) -> Groups:
        """Returns those of the saved `groups` that the earlier run had scheduled."""
        if record is None:
            # A version 1 checkpoint only shows whether a scheduler had changed the learning rate.
            self._scheduler_steps = any(
                g.get("lr") != g.get("initial_lr", g.get("lr")) for g in groups
            )
            return groups
        self._scheduler_steps = record["scheduler_steps"]
        self._first = [
            {name: value for name, value in first.items() if saved.get(name, value) != value}
            for first, saved in zip(_padded(record["first"], groups), _numbers(groups), strict=True)
        ]
        return [{n: group[n] for n in f} for f, group in zip(self._first, groups, strict=True)]

    def find_schedulers(self) -> None:
        """Finds the optimiser's schedulers, to detect one that the caller forgot to restore."""
        referrers = gc.get_referrers(self._optimizer)
        members = (r if type(r) is dict else getattr(r, "__dict__", {}) for r in referrers)
        self._schedulers = [each for each in members if isinstance(each.get("last_epoch"), Real)]

    def sign_of_starting_over(self) -> str:
        """Returns evidence that the schedule restarted, or "". Call it before the first step."""
        if self._steps() > 0:
            return ""
        if self._schedulers and self._scheduler_steps > 0:
            return "the optimizer's scheduler has not been stepped"
        now = _numbers(self._optimizer.param_groups)
        for index, (first, group) in enumerate(zip(self._first, now, strict=False)):
            for name in first:
                if group.get(name) == first[name]:
                    value = self._optimizer.param_groups[index][name]
                    return f"{name} is back at its first value, {value}"
        return ""

    def begin(self) -> None:
        """Records the starting values. Call it before the first step of a run."""
        now = _numbers(self._optimizer.param_groups)
        self._first = [g | f for g, f in zip(now, _padded(self._first, now), strict=True)]
        self._scheduler_steps = 0

    def is_taken_up_by(self, restored: list[object]) -> bool:
        """Whether one of those objects is a scheduler, or has restored one that it holds."""
        own = self._optimizer, self._optimizer.param_groups
        members = [member for each in restored for member in getattr(each, "__dict__", {}).values()]
        members += [item for each in members if isinstance(each, list | tuple) for item in each]
        if any(member is own[0] or member is own[1] for member in members):
            return True
        if restored:
            self.find_schedulers()
        return self._steps() > 0

    def _steps(self) -> float:
        return max((float(each["last_epoch"]) for each in self._schedulers), default=0)


class Schedules:
    """One `Schedule` for each optimiser. A checkpoint has one record for the groups of all."""

    def __init__(self, optimizer: StageOptimizer) -> None:
        self._optimizer = optimizer
        self.members = [Schedule(source) for source in optimizer.sources]

    def record(self) -> dict[str, Any]:
        records = [member.record() for member in self.members]
        groups = [source.param_groups for source in self._optimizer.sources]
        firsts = map(_padded, (record["first"] for record in records), groups)
        return {
            "first": [group for first in firsts for group in first],
            "scheduler_steps": max(record["scheduler_steps"] for record in records),
        }

    def resume(self, record: dict[str, Any] | None, groups: Groups) -> list[Groups]:
        """Returns the result of `Schedule.resume` for each optimiser."""
        divide = self._optimizer.by_member
        parts = self.members, divide(record["first"] if record else []), divide(groups)
        return [
            member.resume(record and record | {"first": first}, own)
            for member, first, own in zip(*parts, strict=True)
        ]


def _padded(first: Numbers, groups: Groups) -> Numbers:
    """Pads for the groups that were added during the run."""
    return [*first, *({} for _ in groups)][: len(groups)]


def _numbers(groups: Groups) -> Numbers:
    def is_number(value: object) -> bool:
        return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)

    found: Numbers = []
    for group in groups:
        items = {
            n: v if isinstance(v, tuple | list) else [v] for n, v in group.items() if n != "params"
        }
        found.append({n: list(map(float, v)) for n, v in items.items() if all(map(is_number, v))})
    return found
