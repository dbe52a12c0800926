"""Flattens a batch into its tensors, and rebuilds it around other tensors."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tugline._base.errors import ConfigError
from tugline._capture import arrays

_MAX_DEPTH = 64
# The name of the dynamic dimension that all tensors of a batch have on their batch axis.
ROWS = "rows"


class Axis(NamedTuple):
    """Names a size or a stride of one of a batch's tensors."""

    path: str
    dim: int
    is_stride: bool = False


Shape = tuple[tuple[Axis, int], ...]
# The batch dimension of each tensor, by path. Every micro-batch gets the other tensors whole.
BatchDims = dict[str, int]


class Batch:
    """A pytree of tuples, lists, dicts and dataclasses."""

    def __init__(
        self,
        tree: Any,
        read_by_python: Collection[str] | None = None,
        unsized: Collection[str] = (),
    ) -> None:
        """Given `read_by_python`, the arrays and lists at all other paths are fed as tensors.

        Only functions that run as Python use the `unsized` tensors, so `shape` says that each has a
        length of 1.
        """
        self.unsized = unsized
        self.tree = tree
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, Any] = {}
        self.other_leaves: dict[str, Any] = {}
        self._read_by_python = read_by_python
        self._shape: list[tuple[Axis, int]] = []
        # Batches of equal structure differ only in `shape` and in their other leaves.
        self.structure = self._take_apart("batch", tree)
        # The sizes, and the strides that do not follow from them.
        self.shape: Shape = tuple(self._shape)

    @functools.cached_property
    def rows(self) -> int | None:
        """The size that its tensors share on dim 0, if they do."""
        sizes = {len(tensor) for tensor in self.tensors.values() if tensor.dim()}
        is_ragged = not self.tensors.keys().isdisjoint(self.unsized)
        return sizes.pop() if len(sizes) == 1 and not is_ragged else None

    def check_not_empty(self) -> None:
        if self.rows == 0:
            raise ConfigError(f"the batch is empty: {next(iter(self.tensors))} has no rows")
        if not self.tensors and all(map(arrays.is_plain, self.other_leaves.values())):
            raise ConfigError(
                "the batch has no tensor; it must be a tensor, or a pytree of tuples, lists, dicts "
                f"and dataclasses with tensors in it, and is a {type(self.tree).__name__}"
            )

    def leading_dims(self) -> BatchDims:
        return {path: 0 for path, tensor in self.tensors.items() if self.rows and tensor.dim()}

    def rows_along(self, dims: BatchDims) -> int:
        return next((self.tensors[path].shape[dim] for path, dim in dims.items()), 1)

    def split(self, dims: BatchDims, sizes: list[int]) -> list[list[Tensor]]:
        """Returns the tensors of each micro-batch. Row-major tensors stay row-major."""
        columns: list[Iterable[Tensor]] = []
        for path, tensor in self.tensors.items():
            dim = dims.get(path)
            parts = [tensor] * len(sizes) if dim is None else tensor.split(sizes, dim)
            columns.append(map(_packed, parts) if dim and _is_row_major(tensor) else parts)
        return [list(tensors) for tensors in zip(*columns, strict=True)]

    def micro_batch_shape(self, dims: BatchDims, rows: int) -> Shape:
        return tuple(
            (axis, rows if not axis.is_stride and dims.get(axis.path) == axis.dim else size)
            for axis, size in self.shape
        )

    def first_micro_batch(self, dims: BatchDims, rows: int) -> Self:
        micro_batch = self.with_tensors(self.split(dims, [rows, self.rows_along(dims) - rows])[0])
        micro_batch.shape = self.micro_batch_shape(dims, rows)
        return micro_batch

    def with_tensors(self, tensors: list[Tensor]) -> Self:
        other = copy.copy(self)
        other.tensors = dict(zip(self.tensors, tensors, strict=True))
        vars(other).pop("rows", None)
        return other

    def rebuild(self, tensors: list[Tensor], on_read: Callable[[str], None]) -> Any:
        """Returns the same pytree with other tensors. `on_read` reports an array that is read."""
        leaves: dict[str, Any] = dict(zip(self.tensors, tensors, strict=True))
        for path, array in self.arrays.items():
            leaves[path] = arrays.FedArray(
                array, leaves.get(path), functools.partial(on_read, path)
            )
        return _rebuild("batch", self.tree, leaves)

    def _take_apart(self, path: str, tree: Any, depth: int = 0) -> Hashable:
        if isinstance(tree, Tensor):
            return self._take(path, tree)
        may_feed = self._read_by_python is not None and path not in self._read_by_python
        if may_feed and arrays.is_array(tree) and (depth > 0 or not isinstance(tree, list | tuple)):
            self.arrays[path] = tree
            tensor = arrays.to_tensor(tree)
            kind: type = type(tree)
            return kind, None if tensor is None else self._take(path, tensor)
        if (members := _members(tree)) is None:
            self.other_leaves[path] = tree
            return None
        if depth == _MAX_DEPTH:
            raise ConfigError(
                f"{path:.40}... is nested deeper than the limit of {_MAX_DEPTH}, or holds itself"
            )
        inner = ((k, self._take_apart(f"{path}[{k!r}]", v, depth + 1)) for k, v in members)
        return type(tree), *inner

    def _take(self, path: str, tensor: Tensor) -> Hashable:
        check_dense(path, tensor)
        if tensor.requires_grad:
            raise ConfigError(
                f"{path} requires grad, but no gradient flows back into a batch; detach it, "
                "or move what made it into the model"
            )
        self.tensors[path] = tensor
        sizes = (1, *tensor.shape[1:]) if path in self.unsized else tensor.shape
        self._shape += [(Axis(path, dim), size) for dim, size in enumerate(sizes)]
        if not (is_row_major := _is_row_major(tensor)):
            self._shape += [(Axis(path, dim, True), n) for dim, n in enumerate(tensor.stride())]
        return tensor.dtype, tensor.dim(), is_row_major, tensor.is_cuda


def micro_batch_sizes(rows: int, micro_batches: int) -> list[int]:
    """The sizes that `tensor_split` gives, without the empty ones."""
    least, longer = divmod(rows, micro_batches)
    return [least + 1] * longer + [least] * (micro_batches - longer if least else 0)


def check_dense(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ConfigError(f"{name} is on the device {tensor.device}; use the CPU or a CUDA GPU")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ConfigError(
            f"{name} is sparse, nested or quantised; only dense tensors are supported"
        )


def _is_row_major(tensor: Tensor) -> bool:
    return tensor.stride() == _row_major_strides(tensor.shape)


@functools.lru_cache(maxsize=1024)
def _row_major_strides(sizes: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def _packed(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _members(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(tree, Mapping):
        return tree.items()
    if isinstance(tree, tuple | list):
        return enumerate(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [each.name for each in dataclasses.fields(tree) if hasattr(tree, each.name)]
        # `__post_init__` may have added attributes that are not fields.
        return (getattr(tree, "__dict__", {}) | {n: getattr(tree, n) for n in names}).items()
    return None


def _rebuild(path: str, tree: Any, leaves: dict[str, Any]) -> Any:
    if path in leaves or (members := _members(tree)) is None:
        return leaves.get(path, tree)
    items = {key: _rebuild(f"{path}[{key!r}]", value, leaves) for key, value in members}
    if isinstance(tree, tuple | list):
        kind: Any = type(tree)
        return kind(*items.values()) if hasattr(tree, "_fields") else kind(items.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return items
    rebuilt = copy.copy(tree)
    for key, value in items.items():
        if isinstance(tree, Mapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # The dataclass may be frozen.
    return rebuilt
