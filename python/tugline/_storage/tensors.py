"""Tensors as the bytes of a safetensors file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tugline._base.errors import ConfigError
from tugline._storage.files import CHUNK_BYTES

# A message takes memory in both processes, beside the tensors themselves.
_BYTES_IN_A_MESSAGE = 8 << 20

# The dtypes that tugline computes with.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


class Sized(Protocol):
    """A tensor, or what describes one."""

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> torch.Size: ...


def count_bytes(tensor: Sized) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


Item = TypeVar("Item", bound=Sized)


def in_groups(
    tensors: Iterable[tuple[str, Item]], most_bytes: int = _BYTES_IN_A_MESSAGE
) -> Iterator[dict[str, Item]]:
    """Ends a group with the tensor that takes it to `most_bytes`."""
    group: dict[str, Item] = {}
    size = 0
    for name, tensor in tensors:
        group[name] = tensor
        size += 0 if isinstance(tensor, Tensor) and tensor.is_sparse else count_bytes(tensor)
        if size >= most_bytes:
            yield group
            group, size = {}, 0
    if group:
        yield group


def safetensors_chunks(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """Serialises without the safetensors library, which copies all tensors and holds the GIL."""
    header, keys = safetensors_header(tensors)
    yield header
    for key in keys:
        data = _row_major_bytes(tensors[key])
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]


def safetensors_header(tensors: Mapping[str, Sized]) -> tuple[bytes, list[str]]:
    """Also returns the keys in the order in which their bytes must follow."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in ordered:
        if tensor.dtype not in DTYPE_NAMES:
            raise ConfigError(f"a safetensors file cannot hold the dtype {tensor.dtype} of {key}")
        begin, end = end, end + count_bytes(tensor)
        header[key] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [begin, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, [key for key, _ in ordered]


def _row_major_bytes(tensor: Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
