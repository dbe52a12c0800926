"""Tensors that stay in their files, whole or in shards, until some process needs their values."""

import ctypes
import json
import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor

from tugline._base.errors import CheckpointError
from tugline._base.source import printable
from tugline._storage.files import CHUNK_BYTES, File, check_checksum, reporting_reads, stamp_of
from tugline._storage.tensors import DTYPE_NAMES

# The "slice" and "rows" of a `StoredShard`. A whole tensor has neither.
Placement = dict[str, Any]

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Shard:
    """Some of a tensor's elements, row-major. Without a `path`, only this process has them."""

    path: Path | None
    # The file's `stamp_of` when it was opened.
    stamp: tuple[int, ...]
    offset: int
    # Yields the elements once, and then may give their memory back.
    visit: Callable[[], Iterator[Tensor]]
    placement: Placement = field(default_factory=dict)

    def fields(self) -> dict[str, Any]:
        if self.path is None:
            return self.placement | {"data": b"".join(x.numpy().tobytes() for x in self.visit())}
        return self.placement | {"path": os.fsencode(self.path), "offset": self.offset}


@dataclass(frozen=True, eq=False)
class SavedTensor:
    """Elements that no shard has are zero."""

    dtype: torch.dtype
    shape: torch.Size
    shards: tuple[Shard, ...]
    # Those that it gets when it is read. By default it is row-major.
    strides: tuple[int, ...] | None = None
    stored_dtype: torch.dtype | None = None

    def like(self, tensor: Tensor) -> Self:
        """Gives it the tensor's strides, because strides choose kernels."""
        return replace(self, strides=tensor.stride())

    def on_meta(self) -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def is_expanded(self) -> bool:
        return 0 in (self.strides or ())

    def read(self) -> Tensor:
        """Returns a tensor on the CPU with memory of its own."""
        strides = self.on_meta().stride()
        value = torch.empty_strided(self.shape, strides, dtype=self.dtype, device="cpu")
        if self.is_expanded():
            # An expanded dimension has only one element to write.
            first = tuple(slice(None) if step else slice(1) for step in strides)
            value[first] = replace(self, strides=None).read()[first]
        else:
            self.copy_to(value.zero_() if self.shards[0].placement else value)
        return value

    def copy_to(self, target: Tensor) -> None:
        for shard in self.shards:
            for values in shard.visit():
                _place(values, shard.placement, target)

    def files(self) -> dict[Path, tuple[int, ...]]:
        """The stamp of each."""
        return {shard.path: shard.stamp for shard in self.shards if shard.path is not None}

    def describe(self, name: str) -> dict[str, Any]:
        """The `StoredTensor` of messages/cluster.proto."""
        return {
            "name": printable(name),
            "stored_dtype": dtype_name(self.stored_dtype or self.dtype),
            "dtype": dtype_name(self.dtype),
            "sizes": self.shape,
            "strides": self.on_meta().stride(),
            "shards": [shard.fields() for shard in self.shards],
        }


class MappedFile:
    """A safetensors file whose tensors outlive it. They take memory only while they are read."""

    def __init__(self, path: Path, size: int, checksum: str) -> None:
        """Raises a CheckpointError unless it has that size. `verify` compares the checksum."""
        with reporting_reads(path), path.open("rb", buffering=0) as opened:
            status = os.fstat(opened.fileno())
            if status.st_size != size:
                raise CheckpointError(
                    f"{path} has {status.st_size} bytes, and was saved with {size}"
                )
            # Unlike Python's mapping, torch's needs no open descriptor.
            name = f"/proc/self/fd/{opened.fileno()}"
            try:
                self._bytes = torch.from_file(name, False, size, dtype=torch.uint8, device="cpu")
            except RuntimeError as error:
                raise CheckpointError(f"cannot read {path}: {error}") from None
        self.file = File(path, size, checksum, stamp_of(status))

    def verify(self) -> None:
        found = xxhash.xxh3_64()
        for begin in range(0, self.file.size, CHUNK_BYTES):
            for chunk in self._visit(begin, begin + CHUNK_BYTES):
                found.update(chunk.numpy().data)
        check_checksum(self.file.path, found.hexdigest(), self.file.checksum)

    def tensors(self) -> dict[str, SavedTensor]:
        try:
            start = _LENGTH_BYTES + int.from_bytes(self._read(0, _LENGTH_BYTES), "little")
            header = json.loads(self._read(_LENGTH_BYTES, min(start, self.file.size)))
            header.pop("__metadata__", None)
            return {key: self._tensor(header[key], start) for key in sorted(header)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self.verify()
            raise CheckpointError(f"{self.file.path} is not a safetensors file") from None

    def _tensor(self, entry: dict[str, Any], start: int) -> SavedTensor:
        dtype, shape = _DTYPES[entry["dtype"]], torch.Size(entry["shape"])
        begin, end = (start + offset for offset in entry["data_offsets"])
        if end - begin != shape.numel() * dtype.itemsize or end > self.file.size:
            raise ValueError

        def visit() -> Iterator[Tensor]:
            return (data.view(dtype).view(shape) for data in self._visit(begin, end))

        return SavedTensor(dtype, shape, (Shard(self.file.path, self.file.stamp, begin, visit),))

    def _read(self, begin: int, end: int) -> bytes:
        return b"".join(data.numpy().tobytes() for data in self._visit(begin, end))

    def _visit(self, begin: int, end: int) -> Iterator[Tensor]:
        yield self._bytes[begin:end]
        # Mapped pages count as this process's memory, and a fault maps its neighbours too.
        address, size = ctypes.c_void_p(self._bytes.data_ptr()), ctypes.c_size_t(self.file.size)
        _libc.madvise(address, size, mmap.MADV_DONTNEED)


_libc = ctypes.CDLL(None)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _place(values: Tensor, placement: Placement, whole: Tensor) -> None:
    rows, cut = placement.get("rows"), placement.get("slice")
    own_rows = slice(rows["begin"], rows["end"]) if rows else slice(None)
    if cut is None:
        target = whole[own_rows] if rows else whole
        target.copy_(values)
        return
    ranges = (torch.arange(x["begin"], x["end"], device=whole.device) for x in cut["ranges"])
    indices, values = torch.cat(list(ranges)), values.to(whole.device, whole.dtype)
    if cut["dim"] == 0:
        whole.index_copy_(0, indices[own_rows], values)
    else:
        whole[own_rows].index_copy_(cut["dim"], indices, values)
