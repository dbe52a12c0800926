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

from torch import Tensor

from tugline._base.torch_private import (
    GRADIENT_PROPERTIES,
    DisableTorchFunctionSubclass,
    tree_leaves,
)

_PROPERTIES = (
    "device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_nested is_quantized is_sparse "
    "itemsize layout nbytes ndim requires_grad retains_grad shape"
)
_METHODS = (
    "__len__ dim element_size is_complex is_contiguous is_floating_point is_inference nelement "
    "numel register_hook requires_grad_ size storage_offset stride"
)
# These reach no value.
_METADATA = frozenset(
    [getattr(Tensor, name) for name in _METHODS.split()]
    + [getattr(Tensor, name).__get__ for name in (*_PROPERTIES.split(), *GRADIENT_PROPERTIES)]
    + [getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")]
)

# By the id of a tensor, which its watcher keeps alive.
_hooks: dict[int, Callable[[Tensor], None]] = {}


def add_access_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
    """`hook` must call `remove_access_hook`, unless it raises."""
    if id(tensor) not in _hooks:
        tensor.__class__ = _hooked_class(type(tensor))
    _hooks[id(tensor)] = hook


def remove_access_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
    if _hooks.get(id(tensor)) == hook:
        tensor.__class__ = type(tensor).__bases__[0]
        del _hooks[id(tensor)]


def run_access_hooks(tensors: Iterable[Any], but_for: object = None) -> None:
    """As a torch function would, for those that another listener than `but_for` watches."""
    for tensor in tensors:
        if (hook := _hooks.get(id(tensor), but_for)) != but_for:
            hook(tensor)  # type: ignore[operator]


@contextmanager
def access_hooks_removed(
    tensors: Iterable[Tensor], hook: Callable[[Tensor], None]
) -> Iterator[None]:
    own = [tensor for tensor in tensors if _hooks.get(id(tensor)) == hook]
    for tensor in own:
        remove_access_hook(tensor, hook)
    try:
        yield
    finally:
        for tensor in own:
            add_access_hook(tensor, hook)


def no_access_hooks() -> Any:
    """A context in which this thread's torch functions tell no listener."""
    return DisableTorchFunctionSubclass()


@functools.cache
def _hooked_class(kind: type[Tensor]) -> type[Tensor]:
    def torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            run_access_hooks(tree_leaves((args, kwargs)))
            if not any(id(leaf) in _hooks for leaf in tree_leaves((args, kwargs))):
                return func(*args, **(kwargs or {}))
        with no_access_hooks():
            return func(*args, **(kwargs or {}))

    def deepcopy(tensor: Tensor, memo: Any) -> Any:
        """A parameter's would make the copy of the watched class."""
        run_access_hooks([tensor])
        return kind.__deepcopy__(tensor, memo)

    members = {
        "__torch_function__": classmethod(torch_function),
        "__deepcopy__": deepcopy,
        "__slots__": (),
        "__module__": kind.__module__,
    }
    return new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))


class HookedState(defaultdict[Tensor, Any]):
    """Takes the place of `optimizer.state`. Any use first calls `hook`, if there is one."""

    hook: Callable[[], None] | None = None

    def __reduce__(self) -> Any:
        return defaultdict(dict, self.items()).__reduce__()

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _hooked_method(name: str) -> Callable[..., Any]:
    def method(state: HookedState, *args: Any, **kwargs: Any) -> Any:
        if state.hook is not None:
            state.hook()
        return getattr(defaultdict, name)(state, *args, **kwargs)

    return method


for _name in (
    *("__contains__", "__delitem__", "__eq__", "__getitem__", "__iter__", "__len__", "__repr__"),
    *("__setitem__", "clear", "get", "items", "keys", "pop", "popitem", "setdefault", "update"),
    "values",
):
    setattr(HookedState, _name, _hooked_method(_name))
