"""Finds what a model's cache holds, and builds one around a decoder's feeds."""

import copy
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import SymInt, Tensor

from tugline._base.errors import CaptureError
from tugline._serve.export.model import Tensors

# The `growing_dims` of a recurrent state.
RECURRENT = -1

_MAX_DEPTH = 8


class CacheLayout:
    """Compares the cache of `length` tokens with that of one token less."""

    def __init__(self, shorter: object, cache: object, length: int) -> None:
        self._cache = cache
        self.leaves = leaves_of(cache)
        # For each tensor that a decoder keeps, the dimension that counts the tokens.
        self.growing_dims: dict[str, int] = {}
        # The numbers, and the tensors of one number, that count the tokens.
        self._counters: list[str] = []
        # The tensors that the tokens do not change, such as cross-attention's keys and values.
        self.unchanged: list[str] = []
        self.windows: set[int] = set()
        _copy(cache, "cache", lambda _, leaf: leaf, lambda w: self.windows.add(w.sliding_window))

        before = leaves_of(shorter)
        if before.keys() != self.leaves.keys():
            raise CaptureError("the cache has other parts for another length")
        for path, value in self.leaves.items():
            self._classify(path, before[path], value, (length - 1, length))
        if not self.growing_dims:
            raise CaptureError("no tensor was found in the cache")

    def _classify(self, path: str, old: Any, new: Any, lengths: tuple[int, int]) -> None:
        is_tensor = isinstance(new, Tensor)
        if (not is_tensor or new.dim() == 0) and (old, new) == lengths:
            self._counters.append(path)
        elif not is_tensor:
            if old != new:
                raise CaptureError(f"{path} changes with the tokens, and is not their number")
        elif torch.equal(old, new):
            self.unchanged.append(path)
        elif old.shape == new.shape:
            self.growing_dims[path] = RECURRENT
        else:
            pairs = list(zip(old.shape, new.shape, strict=False))
            if [pair for pair in pairs if pair[0] != pair[1]] != [lengths]:
                raise CaptureError(f"{path} does not grow by one with each token")
            self.growing_dims[path] = pairs.index(lengths)

    def empty(self) -> list[Tensor]:
        """Returns the tensors with which a sequence begins."""
        tensors = [(self.leaves[path], dim) for path, dim in self.growing_dims.items()]
        return [torch.zeros_like(t if d == RECURRENT else t.narrow(d, 0, 0)) for t, d in tensors]

    def around(self, feeds: Tensors, past: int | SymInt) -> object:
        """Returns a cache of `past` tokens. `feeds` has its tensors, by their paths."""

        def swap(path: str, leaf: Any) -> Any:
            if path not in self._counters:
                return feeds.get(path, leaf)
            return torch.full((), past, dtype=leaf.dtype) if isinstance(leaf, Tensor) else past

        return _copy(self._cache, "cache", swap, _slide_without_branches)


def leaves_of(cache: object) -> dict[str, Any]:
    """Returns the tensors and numbers, by their paths."""
    found: dict[str, Any] = {}
    _copy(cache, "cache", found.setdefault, lambda _: None)
    return found


def _slide_without_branches(layer: Any) -> None:
    """transformers asks in Python whether a window is full, and one program must serve both cases.

    The feeds are declared with the size p, and hold only the window. Taking their end changes
    nothing when the program runs, but gives them the right size in the trace.
    """
    kept, update = layer.sliding_window - 1, layer.update

    def get_mask_sizes(new: int) -> tuple[int, int]:
        held = torch.sym_min(layer.cumulative_length, kept)
        return held + new, layer.cumulative_length - held

    def update_window(*args: Any, **kwargs: Any) -> Any:
        layer.keys, layer.values = layer.keys[:, :, -kept:], layer.values[:, :, -kept:]
        return update(*args, **kwargs)

    layer.get_mask_sizes, layer.update = get_mask_sizes, update_window


def _copy(
    value: Any,
    path: str,
    swap: Callable[[str, Any], Any],
    on_window: Callable[[Any], None],
    depth: int = 0,
) -> Any:
    """Copies containers and objects, with `swap(path, leaf)` for each tensor and number. The copy
    of each layer with a sliding window goes to `on_window`.
    """
    if isinstance(value, Tensor | int | float):
        return swap(path, value)
    if depth > _MAX_DEPTH or callable(value) or isinstance(value, ModuleType | Enum):
        return value

    def inner(key: object, item: Any) -> Any:
        return _copy(item, f"{path}.{key}", swap, on_window, depth + 1)

    if isinstance(value, tuple | list):
        items = [inner(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return value
    clone = copy.copy(value)
    table = clone if isinstance(clone, dict) else vars(clone)
    for key, item in list(table.items()):
        table[key] = inner(key, item)
    if getattr(clone, "is_sliding", None) is True and table.get("keys") is not None:
        on_window(clone)
    return clone
