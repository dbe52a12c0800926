"""Tells a pipeline when the caller first looks at a tensor, or at the optimiser's state.

A watched tensor has a subclass of its own class, until the first torch function that reaches its
values. So watching costs a step nothing.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import new_class
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_PROPERTIES = (
    "_backward_hooks _grad _post_accumulate_grad_hooks device dtype grad grad_fn is_cpu is_cuda "
    "is_leaf is_meta is_nested is_quantized is_sparse itemsize layout nbytes ndim requires_grad "
    "retains_grad shape"
)
_METHODS = (
    "__len__ dim element_size is_complex is_contiguous is_floating_point is_inference nelement "
    "numel register_hook requires_grad_ size storage_offset stride"
)
# These reach no value.
_METADATA = frozenset(
    [getattr(Tensor, name) for name in _METHODS.split()]
    + [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")]
)

# By the id of a tensor, which its watcher keeps alive.
_listeners: dict[int, Callable[[Tensor], None]] = {}


def watch(tensor: Tensor, listener: Callable[[Tensor], None]) -> None:
    """`listener` must call `unwatch`, unless it raises."""
    if id(tensor) not in _listeners:
        tensor.__class__ = _watched(type(tensor))
    _listeners[id(tensor)] = listener


def unwatch(tensor: Tensor, listener: Callable[[Tensor], None]) -> None:
    if _listeners.get(id(tensor)) == listener:
        tensor.__class__ = type(tensor).__bases__[0]
        del _listeners[id(tensor)]


def look_at(tensors: Iterable[Any], but_for: object = None) -> None:
    """As a torch function would, for those that another listener than `but_for` watches."""
    for tensor in tensors:
        if (listener := _listeners.get(id(tensor), but_for)) != but_for:
            listener(tensor)  # type: ignore[operator]


@contextmanager
def paused(tensors: Iterable[Tensor], listener: Callable[[Tensor], None]) -> Iterator[None]:
    own = [tensor for tensor in tensors if _listeners.get(id(tensor)) == listener]
    for tensor in own:
        unwatch(tensor, listener)
    try:
        yield
    finally:
        for tensor in own:
            watch(tensor, listener)


def unnoticed() -> Any:
    """A context in which this thread's torch functions tell no listener."""
    return torch._C.DisableTorchFunctionSubclass()


@functools.cache
def _watched(kind: type[Tensor]) -> type[Tensor]:
    def torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            look_at(tree_leaves((args, kwargs)))
            if not any(id(leaf) in _listeners for leaf in tree_leaves((args, kwargs))):
                return func(*args, **(kwargs or {}))
        with unnoticed():
            return func(*args, **(kwargs or {}))

    def deepcopy(tensor: Tensor, memo: Any) -> Any:
        """A parameter's would make the copy of the watched class."""
        look_at([tensor])
        return kind.__deepcopy__(tensor, memo)

    members = {
        "__torch_function__": classmethod(torch_function),
        "__deepcopy__": deepcopy,
        "__slots__": (),
        "__module__": kind.__module__,
    }
    return new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))


class WatchedState(defaultdict[Tensor, Any]):
    """Takes the place of `optimizer.state`. Any use first calls `listener`, if there is one."""

    listener: Callable[[], None] | None = None

    def __reduce__(self) -> Any:
        return defaultdict(dict, self.items()).__reduce__()

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _noticing(name: str) -> Callable[..., Any]:
    def method(state: WatchedState, *args: Any, **kwargs: Any) -> Any:
        if state.listener is not None:
            state.listener()
        return getattr(defaultdict, name)(state, *args, **kwargs)

    return method


for _name in (
    *("__contains__", "__delitem__", "__eq__", "__getitem__", "__iter__", "__len__", "__repr__"),
    *("__setitem__", "clear", "get", "items", "keys", "pop", "popitem", "setdefault", "update"),
    "values",
):
    setattr(WatchedState, _name, _noticing(_name))
