"""Calls a trainer's `compute_loss` during a capture, and diverts its side effects to a tape."""

import builtins
import gc
import itertools
import operator
import sys
import traceback
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tugline._capture.python_state import MISSING, Change, PythonState
from tugline._capture.recorder import Recorder
from tugline.hf._clone import bare_accelerator
from tugline.hf._deferred import Deferred, Tape, is_from_capture
from tugline.hf._inputs import NotDeferrable, Restart, TrainerInputs, is_method_of
from tugline.hf._patching import replaced


def compute_loss(inputs: TrainerInputs, tape: Tape, *args: Any, **kwargs: Any) -> Any:
    """Leaves the trainer as it was. Raises Restart or NotDeferrable."""
    outside, held = inputs.snapshots()
    attributes = _Attributes(inputs, tape)
    with _DeferItems(tape), replaced(builtins, "print", _deferring_print(tape)):
        loss = _view(attributes).compute_loss(*args, **kwargs)
    attributes.close()

    not_held = {id(change.container) for change in outside.changes()}
    inputs.require_written(
        {
            name
            for name, snapshot in held.items()
            if any(id(each.container) not in not_held for each in _changes(snapshot))
        }
    )
    for snapshot in (outside, *held.values()):
        _defer_changes(snapshot, tape)
    if tape.has_live_values():
        gc.collect()
    if tape.has_live_values():
        # The code has kept one in a place that the tape cannot update.
        raise NotDeferrable
    return loss


def _changes(snapshot: PythonState) -> list[Change]:
    """A capture deals with the changes to modules itself."""
    return [change for change in snapshot.changes() if not isinstance(change.owner, nn.Module)]


def _defer_changes(snapshot: PythonState, tape: Tape) -> None:
    """Moves onto the tape what was added to a list or a dict that is not deferred itself."""
    for change in _changes(snapshot):
        container, old, new = change.container, change.old, change.new
        if isinstance(container, list) and is_from_capture(new):
            if len(new) > len(old) and all(map(operator.is_, old, new)):
                tape.effect(container.extend, new[len(old) :])
                change.put(old)
        # After `total += loss.item()`, the old total would be a constant of the tape.
        elif isinstance(container, dict) and is_from_capture(new) and not change.accumulates:
            tape.effect(container.__setitem__, change.key, new)
            change.put(old)


def _deferring_print(tape: Tape) -> Callable[..., None]:
    original = print

    def deferring(*args: Any, **kwargs: Any) -> None:
        if _is_traced_outside_modules():
            tape.effect(original, *args, **kwargs)
        else:
            original(*args, **kwargs)

    return deferring


def _is_traced_outside_modules() -> bool:
    """A model's own Python is left to the capture, and so is a function that runs on a rank."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    inner = itertools.takewhile(lambda code: code is not compute_loss.__code__, codes)
    return Recorder.current() is not None and nn.Module.__call__.__code__ not in inner


class _DeferItems(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Deferred in types:
            return self._tape.call_torch(func, args, kwargs)
        if func in (Tensor.item, Tensor.__format__) and self._may_defer(args[0]):
            item = self._tape.item(args[0])
            return item if func is Tensor.item else format(item, args[1])
        return func(*args, **(kwargs or {}))

    @staticmethod
    def _may_defer(tensor: Tensor) -> bool:
        return bool(tensor.dim() == 0 or tensor.numel() == 1) and _is_traced_outside_modules()


class _Attributes:
    """What `self` has, as `compute_loss` sees it."""

    def __init__(self, inputs: TrainerInputs, tape: Tape) -> None:
        self.trainer, self._inputs, self._tape = inputs.trainer, inputs, tape
        self._assigned: dict[str, Any] = {}
        # These were read as plain values, so the capture depends on them.
        self._read: dict[str, Any] = {}

    def get(self, view: object, name: str) -> Any:
        if name in self._assigned:
            return self._assigned[name]
        if name in ("__dict__", "__reduce_ex__"):
            # The capture is about to send the function to a rank.
            raise NotDeferrable
        self._inputs.require_read(name)
        if name == "log":
            self._record_assignments()
        if self._inputs.defers(name):
            return self._tape.attribute(name)
        if name == "accelerator":
            return bare_accelerator(self.trainer.accelerator)
        value = self._read[name] = getattr(self.trainer, name, MISSING)
        if value is MISSING:
            raise AttributeError(
                f"{type(self.trainer).__name__!r} object has no attribute {name!r}"
            )
        return MethodType(value.__func__, view) if is_method_of(self.trainer, value) else value

    def set(self, name: str, value: Any) -> None:
        if name in self._read:
            old = self._read[name]
            if value is old:
                return
            if (old is None or old is MISSING) and not _holds_fakes(value):
                # This is a lazy initialisation, which must not be repeated in each step.
                setattr(self.trainer, name, value)
                raise Restart
            self._tape.check_unchanged_within_step(frozenset([name]))
        self._inputs.require_written({name})
        self._assigned[name] = value

    def close(self) -> None:
        self._record_assignments()
        self._assigned.clear()

    def _record_assignments(self) -> None:
        for name, value in self._assigned.items():
            self._tape.effect(setattr, self.trainer, name, value)


def _holds_fakes(value: Any) -> bool:
    return is_from_capture(value) or is_from_capture(getattr(value, "__dict__", None))


def _view(attributes: _Attributes) -> Any:
    class View:
        def __getattribute__(self, name: str) -> Any:
            # `super()` and `isinstance` go by this.
            return type(attributes.trainer) if name == "__class__" else attributes.get(self, name)

        def __setattr__(self, name: str, value: object) -> None:
            attributes.set(name, value)

    return View()
