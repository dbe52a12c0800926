"""Converts a pytree of plain values and tensors to JSON and named tensors, without pickle."""

import base64
import math
import os
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tugline._storage.shards import SavedTensor

MAX_DEPTH = 64

_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter, "dict": dict}
_SEQUENCES: dict[str, Any] = {
    "Size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}


class NotPlainError(Exception):
    """A value cannot be saved. The message gives its path in the pytree."""


class Elsewhere:
    """The base of what stands for a dense tensor that another process holds."""


def encode(value: Any, path: str, keep: Callable[[str, Any], str], depth: int = 0) -> Any:
    """`keep(path, tensor)` stores a dense tensor, or what stands for one, and returns its key."""
    if depth > MAX_DEPTH:
        raise NotPlainError(f"{path:.60}... is nested more than {MAX_DEPTH} deep, or holds itself")

    def inner(item: Any, name: object) -> Any:
        return encode(item, f"{path}.{name}", keep, depth + 1)

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("=")))
        return {"array" if isinstance(value, np.ndarray) else "scalar": keep(path, array)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, Tensor) and value.is_sparse:
        # `indices()` and `values()` refuse a tensor that is not coalesced.
        indices, values = torch.ops.aten._indices(value), torch.ops.aten._values(value)
        parts = indices, values, list(value.shape), value.is_coalesced()
        return {"sparse": [inner(part, index) for index, part in enumerate(parts)]}
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    if is_dense or isinstance(value, SavedTensor | Elsewhere):
        return {"tensor": keep(path, value)}
    if isinstance(value, Mapping):
        kind = next((name for name, t in _MAPPINGS.items() if isinstance(value, t)), "dict")
        return {kind: [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [inner(item, index) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return next(({n: items} for n, t in _SEQUENCES.items() if isinstance(value, t)), items)
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if isinstance(value, Path):
        return {"path": os.fspath(value)}
    raise NotPlainError(
        f"{path} is a {type(value).__name__}, and a checkpoint holds only tensors, arrays, numbers "
        "and text, in lists, tuples, sets and dicts"
    )


def decode(
    encoded: Any, tensor_at: Callable[[str], Tensor], dense_at: Callable[[str], Any] | None = None
) -> Any:
    """`dense_at` gives what stands for each dense tensor, in place of `tensor_at`."""
    if isinstance(encoded, list):
        return [decode(item, tensor_at, dense_at) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, contents),) = encoded.items()
    contents = decode(contents, tensor_at, None if kind == "sparse" else dense_at)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(contents))
    constructors: dict[str, Callable[[Any], Any]] = {
        **_SEQUENCES,
        "tensor": dense_at or tensor_at,
        "array": lambda key: tensor_at(key).numpy(),
        "scalar": lambda key: tensor_at(key).numpy()[()],
        "sparse": lambda parts: torch.sparse_coo_tensor(
            *parts[:3], is_coalesced=parts[3], check_invariants=True
        ),
        "float": float,
        "complex": complex,
        "deque": lambda parts: deque(*parts),
        "bytes": base64.b64decode,
        "dtype": lambda name: getattr(torch, name),
        "device": torch.device,
        "path": Path,
    }
    return constructors[kind](contents)


def is_plain(value: object) -> bool:
    try:
        encode(value, "", lambda path, _: path)
    except NotPlainError:
        return False
    return True
