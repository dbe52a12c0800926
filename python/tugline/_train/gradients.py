"""Gives the caller the gradients of a pipeline's latest step, which stay on their stages."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from tugline._base.native import core
from tugline._base.source import warn
from tugline._graphs.optimizer import StageOptimizer
from tugline._train.grad_property import add_source, clear_gradients, remove_source
from tugline._train.state import StateMirror


@dataclass
class _Step:
    """What the caller has learnt of one step's gradients, and done to them. Keys are ids."""

    stages: core.Pipeline
    state: StateMirror
    is_skipped: bool
    dropped: set[int] = field(default_factory=set)
    zeroed: set[int] = field(default_factory=set)
    fetched: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)
    # A meta model's gradients may not fit in this process together, so they are not kept.
    kept: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def trained(self) -> dict[int, tuple[str, core.GradientNames]]:
        found = self.stages.gradient_names().items()
        return {id(self.state.changing[name]): (name, names) for name, names in found}

    @cached_property
    def unused(self) -> set[int]:
        """This asks the stages, so the job's lock must be held."""
        optional = {
            key: names.presence
            for key, (_, names) in self.trained.items()
            if names.presence is not None and not self.is_skipped
        }
        values = zip(optional, self.state.fetch(list(optional.values())), strict=True)
        return {key for key, value in values if value is not None and value.numel() and not value}


class StepGradients:
    """It is the source of `.grad` for the optimiser's parameters until `close`.

    Nothing is fetched until the caller looks. The gradients of a skipped step are incomplete, and
    read as NaN.
    """

    def __init__(
        self, stages: core.Pipeline, state: StateMirror, optimizer: StageOptimizer
    ) -> None:
        self._stages, self._state, self._optimizer = stages, state, optimizer
        self._step: _Step | None = None
        add_source(self)

    def close(self) -> None:
        self._step = None
        remove_source(self)

    def before_step(self) -> None:
        self._step = None

    def after_step(self, is_skipped: bool) -> None:
        clear_gradients([p for each in self._optimizer.param_groups for p in each["params"]], self)
        self._step = _Step(self._stages, self._state, is_skipped)

    def norms(self, model: nn.Module) -> dict[str, float]:
        """Call this with the job's lock held."""
        if (step := self._step) is None:
            return {}
        used = {key: entry for key, entry in step.trained.items() if key not in step.unused}
        labels = {id(p): name for name, p in model.named_parameters() if id(p) in used}
        labels |= {key: name for key, (name, _) in used.items() if key not in labels}
        if step.is_skipped:
            return dict.fromkeys(labels.values(), math.nan)
        values = self._state.fetch([used[key][1].norm for key in labels])
        norms = {}
        for (key, label), value in zip(labels.items(), values, strict=True):
            is_lost = value is None and self._state.changing[used[key][0]].numel() > 0
            norms[label] = _lost() if is_lost else 0.0 if value is None else float(value)
        return norms

    def get(self, parameter: Tensor) -> Tensor | None:
        step, key = self._step, id(parameter)
        if step is None or key not in step.trained or key in step.dropped:
            return None
        if (gradient := step.fetched.get(key)) is not None:
            return gradient
        with self._state.accessing(), torch.inference_mode(False):
            # Another thread may have made a step while this one waited.
            if step is not self._step or key in step.unused:
                return None
            gradient = step.fetched[key] = self._value(step, parameter)
        self.take_back(parameter, gradient)
        return gradient

    def take_back(self, parameter: Tensor, gradient: Tensor) -> bool:
        step, key = self._step, id(parameter)
        if step is None or step.fetched.get(key) is not gradient:
            return False
        step.dropped.discard(key)
        if not parameter.is_meta:
            step.kept[key] = gradient
        return True

    def zero(self, parameter: Tensor) -> None:
        if (step := self._step) is not None:
            step.zeroed.add(id(parameter))
            if (gradient := step.kept.get(id(parameter))) is not None:
                gradient.zero_()

    def drop(self, parameter: Tensor) -> None:
        if (step := self._step) is not None:
            step.dropped.add(id(parameter))
            step.kept.pop(id(parameter), None)

    def _value(self, step: _Step, parameter: Tensor) -> Tensor:
        device = torch.device("cpu") if parameter.is_meta else parameter.device
        if id(parameter) in step.zeroed:
            return torch.zeros_like(parameter, device=device)
        if step.is_skipped:
            return torch.full_like(parameter, math.nan, device=device)
        [value] = self._state.fetch([step.trained[id(parameter)][1].values])
        if value is None or value.shape != parameter.shape:
            return torch.full_like(parameter, _lost(), device=device)
        return value.to(device, parameter.dtype, copy=True)


def _lost() -> float:
    """A checkpoint holds no gradients, so a recovery that replays no step has none."""
    warn("the latest step's gradients were lost with a node, and read as NaN")
    return math.nan
