"""Keeps a Python object in one tensor of bytes, which stages hold and send like any other state.

It is the length of a pickle, the pickle, and then the object's tensors. An unpacked object's
tensors are views of those, so what changes them in place needs no copy.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from tugline._storage.shards import SavedTensor, Shard
from tugline._storage.tensors import count_bytes

LENGTH_BYTES = 8
_ALIGNMENT = 64
# The pickle may grow this far before the tensors must move.
_HEAD_STEP = 1024

# Gives what stands for a tensor, from its first byte, dtype, shape and strides.
View = Callable[[int, torch.dtype, tuple[int, ...], tuple[int, ...]], Any]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # This maps each tensor's id to the tensor and its offset.
        self.tensors: dict[int, tuple[Any, int]] = {}
        self.end = 0

    def persistent_id(self, value: object) -> Any:
        if isinstance(value, torch.nn.Parameter | torch.optim.Optimizer):
            raise TypeError(f"it holds a {type(value).__name__}, of which a copy would be no use")
        if not isinstance(value, Tensor | SavedTensor):
            return None
        if id(value) not in self.tensors:
            self.tensors[id(value)] = value, self.end
            self.end += _rounded_up(count_bytes(value), _ALIGNMENT)
        tensor = value if isinstance(value, Tensor) else value.on_meta()
        return self.tensors[id(value)][1], *_layout_of(tensor)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, view: View) -> None:
        super().__init__(io.BytesIO(data))
        self._view, self._start = view, _rounded_up(LENGTH_BYTES + len(data), _HEAD_STEP)
        self._tensors: dict[Any, Any] = {}

    def persistent_load(self, place: Any) -> Any:
        return self._tensors.setdefault(place, self._view(self._start + place[0], *place[1:]))


def head_length(packed: Tensor) -> int:
    """Returns the bytes that precede the tensors. It needs only the first `LENGTH_BYTES`."""
    return LENGTH_BYTES + int.from_bytes(packed.numpy()[:LENGTH_BYTES].tobytes(), "little")


def unpack(packed: Tensor, view: View | None = None) -> Any:
    """Returns the packed object, or None for an empty tensor. With `view`, the head is enough."""
    if packed.numel() == 0:
        return None
    data = packed.numpy()[LENGTH_BYTES : head_length(packed)].tobytes()
    return _Unpickler(data, view or partial(_view, packed)).load()


def _pickled(value: object) -> tuple[bytes, _Pickler]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.tell().to_bytes(LENGTH_BYTES, "little") + file.getvalue(), pickler


def pack_saved(value: object) -> SavedTensor:
    """As `pack`, but leaves its saved tensors in their files, if they are there as they are."""
    head, pickler = _pickled(value)
    start = _rounded_up(len(head), _HEAD_STEP)
    shards = [_shard_at(0, torch.frombuffer(bytearray(head), dtype=torch.uint8))]
    shards += [_shard_at(start + at, x) for x, at in pickler.tensors.values() if count_bytes(x)]
    return SavedTensor(torch.uint8, torch.Size([start + pickler.end]), tuple(shards))


def _shard_at(at: int, tensor: Tensor | SavedTensor) -> Shard:
    placement = {"rows": {"begin": at, "end": at + count_bytes(tensor)}}
    if isinstance(tensor, SavedTensor):
        shard = tensor.shards[0]
        if not shard.placement and tensor.on_meta().is_contiguous():
            return replace(shard, placement=placement, visit=lambda: map(_bytes, shard.visit()))

    def values() -> Tensor:
        value = tensor.read() if isinstance(tensor, SavedTensor) else tensor
        return _bytes(torch.empty_like(value, device="cpu").copy_(value))

    return Shard(None, (), 0, lambda: iter([values()]), placement)


def _bytes(dense: Tensor) -> Tensor:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def pack(value: object, earlier: Tensor | None = None) -> Tensor:
    """Reuses `earlier` if all of the object's tensors are still in their places in it."""
    head, pickler = _pickled(value)
    start = _rounded_up(len(head), _HEAD_STEP)

    def places(packed: Tensor) -> list[tuple[Tensor, Tensor]]:
        held = pickler.tensors.values()
        return [(tensor, _view(packed[start:], at, *_layout_of(tensor))) for tensor, at in held]

    packed = earlier
    if (
        packed is None
        or packed.numel() != start + pickler.end
        or not all(place.is_set_to(tensor) for tensor, place in places(packed))
    ):
        packed = torch.zeros(start + pickler.end, dtype=torch.uint8, device="cpu")
        for tensor, place in places(packed):
            place.copy_(tensor.detach())
    packed[: len(head)] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
    return packed


def _layout_of(tensor: Tensor) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
    """Keeps the tensor's own strides, unless they leave gaps or overlap."""
    return tensor.dtype, tuple(tensor.shape), torch.empty_like(tensor, device="meta").stride()


def _view(
    payload: Tensor, at: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    # Autograd does not see this as a view, so it may be detached or given other data.
    offset = (int(payload.storage_offset()) + at) // dtype.itemsize
    return torch.empty(0, dtype=dtype, device="cpu").set_(
        payload.untyped_storage(), offset, shape, strides
    )


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step
