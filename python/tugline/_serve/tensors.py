"""What goes into a `DistModel` and comes out, with PaddlePaddle's names."""

import enum
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tugline._base import checks
from tugline._base.errors import ConfigError

Array = NDArray[Any] | Tensor
Lod = list[list[int]]


class DistModelDataType(enum.IntEnum):
    __module__ = "tugline"

    FLOAT16 = 0
    FLOAT32 = 1
    INT64 = 2
    INT32 = 3
    INT8 = 4
    BFLOAT16 = 5
    BOOL = 6
    UINT8 = 7


_TYPES = {member.name.lower(): member for member in DistModelDataType}


def _torch_dtype(dtype: DistModelDataType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name.lower())
    return found


def _type_of(data: object) -> DistModelDataType:
    if not isinstance(data, np.ndarray | Tensor):
        raise ConfigError(f"data must be a NumPy array or a tensor, not a {type(data).__name__}")
    name = data.dtype.name if isinstance(data, np.ndarray) else str(data.dtype).split(".")[1]
    if name not in _TYPES:
        raise ConfigError(
            f"the data is {name}, and must be one of {', '.join(_TYPES)}; nothing is cast for you"
        )
    return _TYPES[name]


def _bytes_of(data: Array, copy: bool) -> NDArray[np.uint8]:
    """Returns the bytes in row-major order. Without `copy` they are a view of the array."""
    _type_of(data)
    if isinstance(data, Tensor):
        if data.layout != torch.strided or not (data.is_cpu or (copy and data.is_cuda)):
            raise ConfigError(f"the data must be dense and on the CPU, not on {data.device}")
        data = data.detach().cpu()
        data = (data.view(torch.int16) if data.dtype == torch.bfloat16 else data).numpy()
    if copy:
        data = np.array(data, dtype=data.dtype.newbyteorder("="), order="C")
    elif not (data.flags.c_contiguous and data.dtype.isnative):
        raise ConfigError("copy=False needs a row-major array without gaps, in native byte order")
    return np.asarray(data).reshape(-1).view(np.uint8)


def _as_tensor(data: NDArray[np.uint8], dtype: DistModelDataType) -> Tensor:
    kind = _torch_dtype(dtype)
    if len(data) % kind.itemsize:
        raise ConfigError(f"{len(data)} bytes are not a whole number of {dtype.name.lower()}s")
    if len(data) == 0:
        return torch.empty(0, dtype=kind)
    is_usable = data.flags.writeable and data.ctypes.data % kind.itemsize == 0
    return torch.from_numpy(data if is_usable else data.copy()).view(kind)


class DistModelDataBuf:
    """Owned or borrowed bytes, made from a size in bytes, a list of floats or an array."""

    __module__ = "tugline"

    def __init__(self, data: int | Sequence[float] | Array = 0) -> None:
        self._is_borrowed = False
        self._memory: NDArray[np.uint8]
        self._length: int
        if isinstance(data, Integral):
            self._memory = np.zeros(checks.whole_number("the size", data, 0), np.uint8)
            self._length = len(self._memory)
        else:
            self.reset(data)  # type: ignore[arg-type]

    @classmethod
    def _over(cls, memory: NDArray[np.uint8], is_borrowed: bool) -> "DistModelDataBuf":
        buffer = cls()
        buffer._memory, buffer._length, buffer._is_borrowed = memory, len(memory), is_borrowed
        return buffer

    def reset(self, data: Sequence[float] | Array) -> None:
        """Refills it. A list becomes float32. A borrowed array is written and cannot grow."""
        if isinstance(data, list | tuple) and all(isinstance(x, Real) for x in data):
            data = np.array(data, np.float32)
        contents = _bytes_of(data, copy=True)  # type: ignore[arg-type]
        if not self._is_borrowed:
            self._memory = contents
        elif not self._memory.flags.writeable:
            raise ConfigError("the buffer borrows an array that is read-only")
        elif len(contents) > len(self._memory):
            raise ConfigError(
                f"the buffer borrows {len(self._memory)} bytes, and cannot grow to {len(contents)}"
            )
        else:
            self._memory[: len(contents)] = contents
        self._length = len(contents)

    def length(self) -> int:
        """Returns the size in bytes."""
        return self._length

    def tolist(self, dtype: str) -> list[Any]:
        """Reads the bytes as "float32", "int64" or another type's name."""
        return self._values(_TYPES[checks.one_of("dtype", dtype, _TYPES)]).tolist()

    def _values(self, dtype: DistModelDataType) -> Tensor:
        return _as_tensor(self._memory[: self._length], dtype)

    def __copy__(self) -> "DistModelDataBuf":
        other = self._over(self._memory if self._is_borrowed else self._memory.copy(), False)
        other._length, other._is_borrowed = self._length, self._is_borrowed
        return other

    def __repr__(self) -> str:
        return f"<tugline.DistModelDataBuf of {self._length} bytes>"


class DistModelTensor:
    """A named array. `name`, `shape`, `data`, `dtype` and `lod` may be set; `run` checks them.

    Args:
        data: A NumPy array or a torch tensor.
        lod: For ragged input, the offsets of its sequences along dimension 0, coarsest level first.
        copy: If false, it borrows the array, and keeps that alive.
    """

    __module__ = "tugline"
    __slots__ = ("data", "dtype", "lod", "name", "shape")

    def __init__(
        self,
        data: Array | None = None,
        name: str = "",
        lod: Sequence[Sequence[int]] = (),
        copy: bool = True,
    ) -> None:
        data = np.empty(0, np.float32) if data is None else data
        self.name = name
        self.dtype = _type_of(data)
        self.shape = list(data.shape)
        self.lod = _checked_lod(name, lod)
        self.data = DistModelDataBuf._over(_bytes_of(data, copy), is_borrowed=not copy)

    def as_tensor(self) -> Tensor:
        """Returns the values as a tensor that shares the buffer's memory."""
        if self.dtype not in _TYPES.values() or not isinstance(self.data, DistModelDataBuf):
            raise ConfigError(
                f"of {self.name!r}, dtype must be a DistModelDataType, and data a DistModelDataBuf"
            )
        dtype = DistModelDataType(self.dtype)
        shape = _whole_numbers(f"the shape of {self.name!r}", self.shape)
        needed = math.prod(shape) * _torch_dtype(dtype).itemsize
        if needed != self.data.length():
            raise ConfigError(
                f"{self.name!r} is {dtype.name.lower()} {shape}, so its buffer must have {needed} "
                f"bytes, and it has {self.data.length()}"
            )
        return self.data._values(dtype).view(shape)

    def as_ndarray(self) -> NDArray[Any]:
        """Like `as_tensor`, for NumPy. NumPy has no bfloat16, so that type gives a float32 copy."""
        tensor = self.as_tensor()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def __repr__(self) -> str:
        kind = getattr(self.dtype, "name", self.dtype)
        return f"<tugline.DistModelTensor {self.name!r}: {kind} {self.shape}>"


def _whole_numbers(what: str, values: Any) -> list[int]:
    values = values.tolist() if isinstance(values, np.ndarray | Tensor) else values
    if not isinstance(values, list | tuple | range):
        raise ConfigError(f"{what} must be a list of whole numbers, not {values!r:.60}")
    return [checks.whole_number(f"each number in {what}", n, 0, 2**63 - 1) for n in values]


def _checked_lod(name: object, lod: object) -> Lod:
    if not isinstance(lod, list | tuple | np.ndarray):
        raise ConfigError(f"the LoD of {name!r} must be a list of levels, not {lod!r:.60}")
    return [_whole_numbers(f"a level of the LoD of {name!r}", level) for level in lod]


def to_native(tensor: object) -> tuple[str, Tensor, Lod]:
    if not isinstance(tensor, DistModelTensor):
        raise ConfigError(f"each input must be a DistModelTensor, not a {type(tensor).__name__}")
    name = checks.text("an input's name", tensor.name)
    return name, tensor.as_tensor(), _checked_lod(name, tensor.lod)


def from_native(name: str, tensor: Tensor, lod: Lod) -> DistModelTensor:
    output = DistModelTensor(tensor, name, lod, copy=False)
    # Nothing else refers to that memory, so the buffer owns it.
    output.data._is_borrowed = False
    return output


def token_ids(what: str, tokens: object) -> list[int]:
    """Accepts one id, a list of ids, or an array with one row."""
    if isinstance(tokens, DistModelTensor):
        tokens = tokens.as_tensor()
    if isinstance(tokens, np.ndarray | np.generic | Tensor):
        tokens = tokens.tolist()
    if isinstance(tokens, list) and tokens and isinstance(tokens[0], list):
        if len(tokens) > 1:
            raise ConfigError(f"{what} has {len(tokens)} rows; call generate once for each")
        tokens = tokens[0]
    return _whole_numbers(what, [tokens] if isinstance(tokens, int) else tokens)
