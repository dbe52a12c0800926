"""What the caller's own code may do with weights on the meta device, whose values stages hold."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import new_class
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import ConfigError
from tugline._base.torch_private import swapped, tree_leaves, version_of
from tugline._train.access_hooks import no_access_hooks
from tugline._train.state import StateMirror, like

# `nn.Parameter` and `state_dict` need plain tensors from these.
_PLAIN_RESULTS = Tensor.detach, Tensor.data.__get__  # type: ignore[attr-defined]
_NO_VALUES = (
    "the model's weights are on the meta device, and only the stages have their values; run the "
    "model with pipe.evaluate(batch, fn), or inside `with pipe.gathered_weights():`"
)


class MetaWeights:
    """Between a pipeline's calls, these tensors refuse to be computed with real ones.

    Several CPU kernels, such as those of `linear` and `conv2d`, take a weight on the meta device
    without complaint, and return uninitialised memory.
    """

    def __init__(self, tensors: list[Tensor], state: StateMirror) -> None:
        self._tensors, self._state = tensors, state
        self._is_gathered = False
        self.guard()

    def guard(self) -> None:
        for tensor in self._tensors:
            _guard(tensor)

    def unguard(self) -> None:
        for tensor in self._tensors:
            if type(tensor) in _plain_classes:
                tensor.__class__ = _plain_classes[type(tensor)]

    def check_not_gathered(self) -> None:
        if self._is_gathered:
            raise ConfigError("the pipeline cannot be used inside its own gathered_weights()")

    def values(self, device: torch.device | None) -> list[Tensor]:
        """Returns the current values. Those that no step changes stay mapped from their files."""
        # Once the weights are real, a first access would fetch their optimiser state too.
        self._state.optimizer.pull()
        changing = set(map(id, self._state.changing.values()))
        with torch.inference_mode(False):
            return [
                like(tensor, self._state.current_value(tensor))
                .to(device or "cpu", copy=id(tensor) in changing)
                .detach()
                for tensor in self._tensors
            ]

    @contextmanager
    def filled_with(self, values: list[Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            self.unguard()
            stack.callback(self.guard)
            for tensor, value in zip(self._tensors, values, strict=True):
                stack.enter_context(swapped(tensor, value))
            versions = list(map(version_of, self._tensors))
            self._is_gathered = bool(self._tensors)
            try:
                yield
            finally:
                self._is_gathered = False
            for tensor, version in zip(self._tensors, versions, strict=True):
                if version_of(tensor) != version:
                    raise ConfigError(
                        f"{self._state.name_of(tensor)} was changed inside gathered_weights(), "
                        "which only lends a copy; the stages have kept their value"
                    )


# This maps each class with a guard to the class without it.
_plain_classes: dict[type[Tensor], type[Tensor]] = {}


def _guard(tensor: Tensor) -> None:
    if type(tensor) not in _plain_classes:
        tensor.__class__ = _guarded_class(type(tensor))


@functools.cache
def _guarded_class(kind: type[Tensor]) -> type[Tensor]:
    members = {
        "__torch_function__": classmethod(_torch_function),
        "__slots__": (),
        "__module__": kind.__module__,
    }
    guarded = new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))
    _plain_classes[guarded] = kind
    return guarded


def _torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with no_access_hooks():
        given = _tensors_in((args, kwargs))
        is_mixed = any(t.is_meta for t in given) and any(t.dim() and not t.is_meta for t in given)
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if is_mixed or "meta tensor" in str(error):
                raise ConfigError(_NO_VALUES) from error
            raise
        made = _tensors_in(result)
        # The next step reports a write, and names the weight.
        if is_mixed and made and not (result is given[0] and result.is_meta):
            raise ConfigError(_NO_VALUES)
        # What is computed from a weight, such as its transpose, has no values either.
        for tensor in made if func not in _PLAIN_RESULTS else ():
            if tensor.is_meta:
                _guard(tensor)
    return result


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
