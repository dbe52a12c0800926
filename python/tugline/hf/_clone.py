"""Runs a `compute_loss` whose Python needs the values at once, and so must run on a rank.

The pipeline sends such a function to a rank with its arguments. So `self` is a clone that has only
the attributes that the code uses, and neither the data sets nor the optimiser.
"""

import copy
from types import MethodType
from typing import Any

from tugline._base.errors import NeedsPythonError
from tugline._capture.recorder import Recorder
from tugline.hf._inputs import TrainerInputs, is_method_of

# An accelerator keeps in these all that it has prepared.
_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")


def bare_accelerator(accelerator: Any) -> Any:
    bare = copy.copy(accelerator)
    vars(bare).update({name: [] for name in _PREPARED}, gradient_state=None)
    # On a loader's last batch it would drop rows, and a capture also serves other batches.
    bare.gather_for_metrics = _as_it_is
    return bare


def _as_it_is(data: Any, use_gather_object: bool = False) -> Any:
    return data


class _LogQueue:
    def __init__(self) -> None:
        self.queued: list[tuple[Any, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if Recorder.current() is not None:
            raise NeedsPythonError("it calls self.log")
        self.queued.append(copy.deepcopy((args, kwargs)))


class TrainerClone:
    def __init__(self, inputs: TrainerInputs) -> None:
        self._inputs, self._trainer = inputs, inputs.trainer
        self._log = _LogQueue()
        self._given: dict[str, Any] = {}
        self.clone: Any = object.__new__(type(self._trainer))
        vars(self.clone).update(
            log=self._log, accelerator=bare_accelerator(self._trainer.accelerator)
        )

    def refresh(self) -> None:
        own = vars(self._trainer)
        for name in sorted(own.keys() & self._inputs.used_names()):
            value = own[name]
            is_bound = is_method_of(self._trainer, value)
            vars(self.clone)[name] = MethodType(value.__func__, self.clone) if is_bound else value
        self._given = dict(vars(self.clone))

    def write_back(self) -> None:
        for name, value in vars(self.clone).items():
            if name not in self._given or self._given[name] is not value:
                setattr(self._trainer, name, value)
        while self._log.queued:
            args, kwargs = self._log.queued.pop(0)
            self._trainer.log(*args, **kwargs)
