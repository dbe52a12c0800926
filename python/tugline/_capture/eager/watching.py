"""Watches Python code on real tensors: its arithmetic, and what it reads from the tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tugline._base.native import core
from tugline._base.source import running_line
from tugline._base.torch_private import OpOverload, TorchDispatchMode
from tugline._capture.pytrees import tensors_in

_READ_WHOLE_TENSORS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


def flops_of(op: OpOverload, args: Sequence[Any], result: Any) -> Any:
    """Counts only matmuls, convolutions and attention, which are nearly all of a model's."""
    name = op.name()
    if core.has_trait(name, core.Trait.MATMUL):
        return 2 * result.numel() * tensors_in(args)[-2].shape[-1]
    if name == "aten::convolution":
        return 2 * result.numel() * math.prod(args[1].shape[1:])
    if name.startswith("aten::_scaled_dot_product") and not name.endswith("backward"):
        return 4 * args[0].numel() * args[1].shape[-2]
    return 0


class Observations:
    def __init__(self) -> None:
        self.flops = 0
        # By line, these are the values and the data-dependent sizes that reached Python.
        self.reads: dict[str, list[Any]] = defaultdict(list)
        self.reads_floats = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Ops(self), _Functions(self):
            yield

    def read(self, value: Any, of: Sequence[Tensor] = ()) -> None:
        self.reads[running_line()].append(value)
        self.reads_floats |= any(each.is_floating_point() for each in of)


class _Ops(TorchDispatchMode):
    def __init__(self, observations: Observations) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observations = observations

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        self._observations.flops += flops_of(op, args, result)
        if torch.Tag.data_dependent_output in op.tags:
            self._observations.read(result, tensors_in(args))
        elif torch.Tag.dynamic_output_shape in op.tags and not _indexes_by_position(op, args):
            self._observations.read([each.shape for each in tensors_in(result)])
        return result


def _indexes_by_position(op: OpOverload, args: Sequence[Any]) -> bool:
    is_index = op is torch.ops.aten.index.Tensor
    return is_index and all(index.dtype != torch.bool for index in tensors_in(args[1]))


class _Functions(TorchFunctionMode):
    def __init__(self, observations: Observations) -> None:
        super().__init__()
        self._observations = observations

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _READ_WHOLE_TENSORS:
            self._observations.read(result if func is Tensor.tolist else result.tolist(), args[:1])
        return result
