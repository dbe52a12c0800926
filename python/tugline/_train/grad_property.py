"""Lets `parameter.grad` show a gradient that a stage holds, while a pipeline is open.

`nn.Parameter` gets a property, because a subclass would change `type(parameter)`, which torch's
tracers test. Autograd's own slot stays empty, so the caller's backward passes add to nothing.
"""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tugline._train.access_hooks import no_access_hooks

# This is the descriptor of autograd's own slot.
_SLOT: Any = Tensor.grad


class GradientSource(Protocol):
    """Its methods ignore the parameters for which it has no gradient. Any thread may call them."""

    def get(self, parameter: Tensor) -> Tensor | None: ...
    def zero(self, parameter: Tensor) -> None: ...
    def drop(self, parameter: Tensor) -> None: ...
    def take_back(self, parameter: Tensor, gradient: Tensor) -> bool:
        """Shows that gradient again and returns True, if it came from `get`."""


class _Thread(threading.local):
    is_hiding = False


_sources: list[GradientSource] = []
_thread = _Thread()
# A forked child cannot reach the stages.
os.register_at_fork(after_in_child=_sources.clear)


def add_source(source: GradientSource) -> None:
    _sources.append(source)
    nn.Parameter.grad = property(_get, _set, _delete)  # type: ignore[assignment]
    _watch_optimizers()


def remove_source(source: GradientSource) -> None:
    _sources.remove(source)
    if not _sources:
        del nn.Parameter.grad


@functools.cache
def _watch_optimizers() -> None:
    """The hook stays, because the collector may close a pipeline while torch iterates over it."""
    register_optimizer_step_pre_hook(_before_optimizer_step)


@contextmanager
def sources_hidden() -> Iterator[None]:
    """In this context, the calling thread sees only autograd's own gradients."""
    before, _thread.is_hiding = _thread.is_hiding, True
    try:
        yield
    finally:
        _thread.is_hiding = before


def clear_gradients(parameters: list[Tensor], but_for: GradientSource) -> None:
    """Does what `zero_grad` does, in far less time if there is nothing to clear."""
    with no_access_hooks():
        for parameter in [p for p in parameters if _SLOT.__get__(p) is not None]:
            _SLOT.__set__(parameter, None)
    _drop(parameters, [source for source in _sources if source is not but_for])


def _visible_sources() -> list[GradientSource]:
    return [] if _thread.is_hiding else _sources.copy()


def _get(parameter: Tensor) -> Tensor | None:
    own: Tensor | None = _SLOT.__get__(parameter)
    caller = sys._getframe().f_back
    if caller is not None and caller.f_code.co_name == "zero_grad":
        # It reads each gradient only to discard it, which is not worth a fetch.
        keeps_tensors = not caller.f_locals.get("set_to_none", True)
        for source in _visible_sources():
            (source.zero if keeps_tensors else source.drop)(parameter)
        return own
    for source in _visible_sources():
        own = source.get(parameter) if own is None else own
    return own


def _set(parameter: Tensor, gradient: Tensor | None) -> None:
    sources = _visible_sources()
    # `parameter.grad /= 2` assigns the tensor that it has read.
    if gradient is not None and any(each.take_back(parameter, gradient) for each in sources):
        _SLOT.__set__(parameter, None)
        return
    _SLOT.__set__(parameter, gradient)
    _drop([parameter], sources)


def _delete(parameter: Tensor) -> None:
    _set(parameter, None)


def _before_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """The stages have applied their gradients, and the caller must not apply them again."""
    if _sources:
        _drop([p for group in optimizer.param_groups for p in group["params"]], _visible_sources())


def _drop(parameters: list[Tensor], sources: list[GradientSource]) -> None:
    for source in sources:
        for parameter in parameters:
            source.drop(parameter)
