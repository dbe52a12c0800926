"""NumPy arrays and lists in a batch, whose values must not be baked into a capture.

Code that only makes a tensor of one, or never looks at it, needs no new capture for new values.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tugline._capture import patches

_NUMBERS = (bool, int, float)
_MAX_LEVELS = 4
_PROTOCOLS = (
    "abs add and array bool contains eq floordiv ge getitem gt index invert iter le lt matmul mod "
    "mul ne neg or pow radd reduce_ex repr rmul rsub rtruediv setitem sub truediv"
)


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, (*_NUMBERS, str, bytes))


def is_array(value: object, levels: int = _MAX_LEVELS) -> bool:
    if type(value) is np.ndarray:
        return True
    if type(value) not in (list, tuple) or not value or levels == 0:
        return False
    return all(is_plain(item) or is_array(item, levels - 1) for item in value)  # type: ignore[attr-defined]


def to_tensor(array: Any) -> Tensor | None:
    """Returns None if the array is ragged or does not hold numbers."""
    first = array
    while type(first) in (list, tuple):
        first = first[0]
    if not isinstance(first, (np.ndarray, *_NUMBERS)):
        return None
    try:
        return torch.from_numpy(np.require(array, requirements=["C", "A", "W"]))
    except (TypeError, ValueError):
        return None


def _is_list_of_one_type(array: Any) -> bool:
    return type(array) is list and len({*map(type, array)}) == 1 and type(array[0]) in _NUMBERS


def _from_feed(feed: Tensor, is_numpy: bool) -> Any:
    return feed.cpu().numpy() if is_numpy else feed.tolist()


class FedArray:
    """A proxy for an array during capture. Any use but making a tensor calls `on_read`."""

    def __init__(self, array: Any, feed: Tensor | None, on_read: Callable[[], None]) -> None:
        self._is_numpy = isinstance(array, np.ndarray)
        self._has_python_floats = not self._is_numpy and not isinstance(array[0], np.ndarray)
        self._array, self._feed, self._on_read = array, feed, on_read

    def _read(self, *_: object, **__: object) -> NoReturn:
        self._on_read()
        raise TypeError("Python reads an array of the batch")

    def __getattr__(self, name: str) -> Any:
        is_known = name in ("shape", "ndim") and self._is_numpy and self._feed is not None
        return getattr(self._feed, name) if is_known else self._read()

    def __len__(self) -> int:
        return self._read() if self._feed is None else len(self._feed)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` reads this, which counts as a use."""
        return self._read()

    def for_a_rank(self) -> Any:
        """Returns a `__reduce__` that makes the array from its feed, or None if that cannot be."""
        if self._feed is None or not (self._is_numpy or _is_list_of_one_type(self._array)):
            return None
        return _from_feed, (self._feed, self._is_numpy)

    def as_tensor(self, dtype: Any = None, device: Any = None, copies: bool = False) -> Tensor:
        feed = self._read() if self._feed is None else self._feed
        if dtype is None and self._has_python_floats and feed.is_floating_point():
            dtype = torch.get_default_dtype()
        return feed.to(device=device, dtype=dtype, copy=copies)


for _name in _PROTOCOLS.split():
    setattr(FedArray, f"__{_name}__", FedArray._read)


class FeedArrays(TorchFunctionMode):
    def __enter__(self) -> Any:
        from_numpy = torch.from_numpy
        patches.replace(
            torch, "from_numpy", lambda x: x.as_tensor() if type(x) is FedArray else from_numpy(x)
        )
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        converts = func in (torch.tensor, torch.as_tensor, torch.asarray) and len(args) == 1
        if converts and type(args[0]) is FedArray and kwargs.keys() <= {"dtype", "device"}:
            return args[0].as_tensor(**kwargs, copies=func is torch.tensor)
        return func(*args, **kwargs)
