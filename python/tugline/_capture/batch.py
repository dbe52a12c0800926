"""Takes a batch apart into its tensors, and says how its rows are cut."""

import copy
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tugline._errors import ConfigError

_MAX_DEPTH = 64


class Axis(NamedTuple):
    """Names a size or a stride of one of a batch's tensors."""

    path: str
    dim: int
    is_stride: bool = False

    @staticmethod
    def of(path: str, dim: int) -> "Axis":
        """All tensors share their rows."""
        return Axis(path if dim else "", dim)

    @property
    def is_length(self) -> bool:
        return self.dim > 0 and not self.is_stride


Shape = tuple[tuple[Axis, int], ...]


class Batch:
    """A nest of tuples, lists and dicts. Its tensors share their size on dim 0, unless 0-d."""

    def __init__(self, nest: Any) -> None:
        self._nest = nest
        self.tensors: dict[str, Tensor] = {}
        self.other_leaves: dict[str, Any] = {}
        self._shape: list[tuple[Axis, int]] = []
        # Equal for two batches that differ only in `shape`, their other leaves aside.
        self.form = self._take_apart("batch", nest)

    def piece_rows(self, micro_batches: int) -> list[int]:
        """The sizes that `tensor_split` gives, without the empty ones."""
        rows, longer = divmod(self.rows, micro_batches)
        return [rows + 1] * longer + [rows] * (micro_batches - longer if rows else 0)

    def shape(self, rows: int) -> Shape:
        """The sizes of a piece, and the strides that do not follow from them."""
        return (Axis.of("", 0), rows), *self._shape

    def rebuild(self, tensors: list[Tensor]) -> Any:
        """The same nest around other tensors."""
        return _rebuild(self._nest, iter(tensors))

    def _take_apart(self, path: str, nest: Any, depth: int = 0) -> Hashable:
        if isinstance(nest, Tensor):
            check_dense(path, nest)
            if nest.requires_grad:
                raise ConfigError(
                    f"{path} requires grad, but no gradient flows back into a batch; detach it, "
                    "or move what made it into the model"
                )
            self.tensors[path] = nest
            self._shape += [(Axis(path, dim), nest.shape[dim]) for dim in range(1, nest.dim())]
            is_row_major = nest.stride() == _row_major_strides(nest.shape)
            if not is_row_major:
                self._shape += [(Axis(path, dim, True), n) for dim, n in enumerate(nest.stride())]
            return nest.dtype, nest.dim(), is_row_major, nest.is_cuda
        if isinstance(nest, Mapping | tuple | list):
            if depth == _MAX_DEPTH:
                raise ConfigError(
                    f"{path:.40}... is nested deeper than the limit of {_MAX_DEPTH}, "
                    "or holds itself"
                )
            items = nest.items() if isinstance(nest, Mapping) else enumerate(nest)
            inner = ((k, self._take_apart(f"{path}[{k!r}]", v, depth + 1)) for k, v in items)
            return type(nest), *inner
        self.other_leaves[path] = nest
        return None

    @functools.cached_property
    def rows(self) -> int:
        rows = {path: len(tensor) for path, tensor in self.tensors.items() if tensor.dim() > 0}
        if not rows:
            raise ConfigError(
                "the batch has no tensor to split on dim 0; it must be a tensor, or a nest of "
                f"tuples, lists and dicts with tensors in it, and is a {type(self._nest).__name__}"
            )
        first, count = next(iter(rows.items()))
        for path, other in rows.items():
            if other != count:
                raise ConfigError(
                    f"{first} has {count} rows and {path} has {other}; every tensor of a batch is "
                    "split on dim 0, so keep what all rows share in the model or in loss_fn"
                )
        if count == 0:
            raise ConfigError(f"the batch is empty: {first} has no rows")
        return count


def check_dense(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ConfigError(f"{name} is on the device {tensor.device}; use the CPU or a CUDA GPU")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ConfigError(
            f"{name} is sparse, nested or quantised; only dense tensors are supported"
        )


def _row_major_strides(sizes: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def _rebuild(nest: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(nest, Tensor):
        return next(tensors)
    if isinstance(nest, Mapping):
        rebuilt = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, value in nest.items():
            rebuilt[key] = _rebuild(value, tensors)
        return rebuilt
    if isinstance(nest, tuple | list):
        items = [_rebuild(item, tensors) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return nest
