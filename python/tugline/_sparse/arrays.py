"""Turns the keys and gradients that a user gives into the tensors that a table takes."""

import reprlib
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from tugline._base.errors import ConfigError

_KEYS = "keys must be whole numbers of 64 bits, as uint64 or the same bits as int64"


def as_keys(keys: object) -> Tensor:
    """Contiguous int64 [n]."""
    if isinstance(keys, Sequence) and not isinstance(keys, str | bytes):
        # NumPy makes floats of a list with both small and very large numbers.
        for key in keys:
            is_whole = isinstance(key, Integral) and not isinstance(key, bool)
            if not (is_whole and -(2**63) <= int(key) < 2**64):
                raise ConfigError(f"{_KEYS}, not {reprlib.repr(key)}")
        keys = np.array([int(key) % 2**64 for key in keys], dtype=np.uint64)
    array = _array("keys", keys)
    if array.dtype.kind not in "iu" and array.size:
        raise ConfigError(f"{_KEYS}, not {array.dtype}")
    if array.ndim != 1:
        raise ConfigError(f"keys must have one dimension, not the shape {array.shape}")
    dtype = np.uint64 if array.dtype.kind == "u" else np.int64
    return torch.from_numpy(np.require(array, dtype, ["C", "A", "W"]).view(np.int64))


def as_gradients(gradients: object, keys: int, width: int) -> Tensor:
    """Contiguous float32 [keys, width]."""
    array = _array("gradients", gradients)
    if array.dtype.kind not in "fiu":
        raise ConfigError(f"gradients must be real numbers, not {array.dtype}")
    if array.shape != (keys, width) and (keys or array.size):
        raise ConfigError(
            f"gradients must have the shape {(keys, width)}, a row for each key, not {array.shape}"
        )
    with np.errstate(over="ignore"):  # The table names the key of what becomes infinite.
        return torch.from_numpy(np.require(array, np.float32, ["C", "A", "W"]).reshape(keys, width))


def _array(keyword: str, value: object) -> np.ndarray:
    try:
        if isinstance(value, Tensor):
            return (value.float() if value.is_floating_point() else value).numpy(force=True)
        return np.asarray(value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"{keyword} must be a dense array or tensor: {error}") from None
