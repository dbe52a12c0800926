"""The objects of `Recovery(state=...)`, as they were when the caller's loop last came round.

A scheduler is stepped after a step, and a loader gives its batch before one. So there is no moment
within a step at which both are right. The others are read when the next step begins, and a loader
just before it gives that step's batch.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from tugline._base.errors import CheckpointError
from tugline._train.checkpoints import iterator_hooks


class LoopState:
    def __init__(self, objects: Mapping[str, Any], steps_done: Callable[[], int]) -> None:
        self.objects, self._steps_done = dict(objects), steps_done
        self._hooks = {
            name: partial(self._draw, name)
            for name, each in objects.items()
            if (isinstance(each, Iterable) or hasattr(each, "__next__"))
            and not isinstance(each, nn.Module)
        }
        # The state of a loader before the batch that follows so many steps.
        self._earlier: dict[str, tuple[int, Any]] = {}
        self._seen: set[str] = set()
        for name, hook in self._hooks.items():
            iterator_hooks.add_hook(objects[name], hook)

    def after_step(self) -> None:
        """One whose iterator is older than the pipeline tells of no batch."""
        for name in self._hooks.keys() - self._seen:
            self._earlier[name] = self._steps_done(), copy.deepcopy(self._state_of(name))

    def states(self) -> dict[str, Any]:
        return {
            name: self._earlier[name][1] if self._has_earlier(name) else self._state_of(name)
            for name in self.objects
        }

    def restore(self, states: Mapping[str, Any], folder: Path) -> None:
        self._earlier.clear()
        for name, each in self.objects.items():
            if name not in states:
                continue
            state, lacks_functions = states[name]
            try:
                each.load_state_dict(each.state_dict() | state if lacks_functions else state)
            except Exception as error:
                raise CheckpointError(
                    f"state[{name!r}] cannot load what {folder} has for it: "
                    f"{type(error).__name__}: {error}"
                ) from error

    def close(self) -> None:
        for name, hook in self._hooks.items():
            iterator_hooks.remove_hook(self.objects[name], hook)

    def _draw(self, name: str, call: Callable[[], Any]) -> Any:
        self._seen.add(name)
        if self._has_earlier(name):
            return call()
        before = copy.deepcopy(self._state_of(name))
        batch = call()
        # Not if it has ended, for then the next epoch's first batch is the one.
        self._earlier[name] = self._steps_done(), before
        return batch

    def _has_earlier(self, name: str) -> bool:
        return name in self._earlier and self._earlier[name][0] == self._steps_done()

    def _state_of(self, name: str) -> tuple[Any, bool]:
        """Less its functions, which the script makes again; and whether it has any."""
        state = self.objects[name].state_dict()
        if isinstance(state, dict) and any(map(callable, state.values())):
            return {key: value for key, value in state.items() if not callable(value)}, True
        return state, False
