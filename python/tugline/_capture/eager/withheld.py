"""Placeholders for what Python on a rank can reach, but has not been given."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tugline._base.errors import NeedsPythonError
from tugline._base.torch_private import DisableTorchFunctionSubclass, tree_leaves
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.recorder import Recorder

_PROTOCOLS = (
    "abs add and array bool call contains delitem enter eq exit float floordiv format ge getitem "
    "gt index int invert iter le len lt matmul mod mul ne neg next or pow radd rfloordiv rmod rmul "
    "round rpow rsub rtruediv setitem str sub truediv"
)


def _functions(properties: str, methods: str) -> frozenset[object]:
    getters = (getattr(Tensor, name).__get__ for name in properties.split())
    return frozenset((*getters, *(getattr(Tensor, name) for name in methods.split())))


_READ_THE_TYPE = _functions("dtype ndim requires_grad", "dim is_floating_point")
_READ_THE_SIZES = _functions("shape", "size numel __len__")
_READ_THE_DEVICE = _functions("device is_cpu is_cuda is_meta", "")


class WithheldTensor(Tensor):
    """It has a tensor's type, and raises a Miss when anything needs more."""

    index_of_operand: int
    # An activation's sizes may depend on the rows or the length, so they count as its value.
    has_sizes: bool

    @classmethod
    def of(
        cls, index: int, sizes: tuple[int, ...], has_sizes: bool, **like: Any
    ) -> "WithheldTensor":
        made = torch.empty_strided(sizes, (0,) * len(sizes), **like).detach().as_subclass(cls)
        made.index_of_operand, made.has_sizes = index, has_sizes
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(each for each in _leaves((args, kwargs)) if isinstance(each, cls))
        is_known = func in _READ_THE_TYPE or func in _READ_THE_DEVICE
        if not (is_known or (first.has_sizes and func in _READ_THE_SIZES)):
            raise Miss(Kind.OPERAND, first.index_of_operand)
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _leaves(tree: object) -> list[Any]:
    found = tree_leaves(tree)
    return found + [b for x in found if isinstance(x, slice) for b in (x.start, x.stop, x.step)]


class Proxy:
    """Sends every use of itself to `_use`."""

    __slots__ = ()

    def _use(self, name: str) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._use(name)


def _protocol(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._use(name)(*args, **kwargs)


for _name in _PROTOCOLS.split():
    setattr(Proxy, f"__{_name}__", _protocol(f"__{_name}__"))


class WithheldObject(Proxy):
    __slots__ = ("_miss",)

    def __init__(self, kind: Kind, detail: Any = None) -> None:
        self._miss = kind, detail

    def _use(self, name: str) -> NoReturn:
        raise Miss(*self._miss)


class LeftOut(Proxy):
    """Replaces an object in a result, such as a KV cache that varies and that training ignores."""

    __slots__ = ()

    def _use(self, name: str) -> NoReturn:
        if Recorder.current() is None:
            raise Miss(Kind.LEFT_OUT)
        raise LeftOutError("it uses an object whose contents depend on the data")


class LeftOutError(NeedsPythonError):
    pass
