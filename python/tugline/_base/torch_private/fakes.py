"""Reads and makes fake tensors without their mode. The canaries are in test_capture_speed.py."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from tugline._base.torch_private import FakeTensor, FakeTensorMode

# This op reaches the dispatch modes whenever C++ asks a fake tensor for its device.
DEVICE_QUERY = torch.ops.prim.device.default
_META = torch.device("meta")


def answer_device_query(fake: FakeTensor) -> torch.device:
    return _META if fake.fake_mode.in_kernel_invocation else fake.fake_device


def is_ordinary_fake(value: object, mode: FakeTensorMode) -> bool:
    """Whether it is a fake tensor of that mode, with no layout that torch only pretends."""
    return type(value) is FakeTensor and value.fake_mode is mode and value.dispatch_keys is None


def count_symbols(mode: FakeTensorMode) -> int | None:
    """Returns None if the mode has no symbolic shapes."""
    return None if mode.shape_env is None else len(mode.shape_env.var_to_range)


def number_key(number: SymInt | SymFloat | SymBool) -> Hashable:
    """Compares symbolic numbers of one mode. Their own `==` would add a guard."""
    node = number.node
    return node.pytype, node.expr


class FakeFactory:
    """Wraps meta tensors as `FakeTensor(mode, meta, device)` does, in a fifth of the time."""

    def __init__(self, mode: FakeTensorMode) -> None:
        """The mode must be one from `new_fake_mode`."""
        self._mode = mode
        self._attributes: dict[torch.device, dict[str, Any]] = {}

    def wrap(self, meta: Tensor, device: torch.device) -> Tensor:
        if (attributes := self._attributes.get(device)) is None:
            first: Tensor = FakeTensor(self._mode, meta, device)
            self._attributes[device] = dict(vars(first))
            return first
        fake: Tensor = Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
        )
        torch._C._set_throw_on_mutable_data_ptr(fake)
        fake.__dict__ = attributes.copy()
        return fake
