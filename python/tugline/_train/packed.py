"""Keeps a Python object in one tensor of bytes, which stages hold and send like any other state.

It is the length of a pickle, the pickle, and then the object's tensors. An unpacked object's
tensors are views of those, so what changes them in place needs no copy.
"""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

_LENGTH_BYTES = 8
_ALIGNMENT = 64
# The pickle may grow this far before the tensors must move.
_HEAD_STEP = 1024


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # This maps each tensor's id to the tensor and its offset.
        self.tensors: dict[int, tuple[Tensor, int]] = {}
        self.end = 0

    def persistent_id(self, value: object) -> Any:
        if isinstance(value, torch.nn.Parameter | torch.optim.Optimizer):
            raise TypeError(f"it holds a {type(value).__name__}, of which a copy would be no use")
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self.tensors:
            self.tensors[id(value)] = value, self.end
            self.end += _rounded_up(value.nbytes, _ALIGNMENT)
        return self.tensors[id(value)][1], *_layout_of(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, payload: Tensor) -> None:
        super().__init__(io.BytesIO(data))
        self._payload = payload
        self._tensors: dict[Any, Tensor] = {}

    def persistent_load(self, place: Any) -> Tensor:
        return self._tensors.setdefault(place, _view(self._payload, *place))


def unpack(packed: Tensor) -> Any:
    """Returns the packed object, or None for an empty tensor."""
    if packed.numel() == 0:
        return None
    data = packed.numpy()
    end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    return _Unpickler(
        data[_LENGTH_BYTES:end].tobytes(), packed[_rounded_up(end, _HEAD_STEP) :]
    ).load()


def pack(value: object, earlier: Tensor | None = None) -> Tensor:
    """Reuses `earlier` if all of the object's tensors are still in their places in it."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    head = file.tell().to_bytes(_LENGTH_BYTES, "little") + file.getvalue()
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
