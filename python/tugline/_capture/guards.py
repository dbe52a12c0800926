"""Lets Python read a tensor's value at capture, and has every step check that it is the same."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tugline._base.errors import NeedsPythonError
from tugline._base.torch_private import DataDependentOutputException, OpOverload, has_known_value
from tugline._capture.recorder import Recorder
from tugline._capture.variables import bytes_of

READS_A_VALUE = "it needs a tensor's value in Python"
_TOOK_ANOTHER_BRANCH = "this condition was {} when it was captured, and now it is not"
_READ_ANOTHER_VALUE = (
    "Python read {:.60} from a tensor when this was captured, and now it has another value"
)

aten = torch.ops.aten


class InterceptReads(TorchFunctionMode):
    """Catches reads that bypass the dispatcher, which would bake the current value in."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and args[0].dtype != torch.bool:
            return bool(args[0] != 0)  # The dispatcher would show a read of the number itself.
        if func is Tensor.__format__ and args[0].dim() == 0:
            return format(args[0].item(), *args[1:])  # torch does so only for a plain tensor.
        reads = func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        if not reads or has_known_value(args[0]):
            return func(*args, **(kwargs or {}))
        if func is not Tensor.tolist:
            raise NeedsPythonError(READS_A_VALUE)
        return _guarded(self._recorder, args[0])


def read(recorder: Recorder, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Evaluates an op that returns a data-dependent Python value, and guards that value."""
    try:
        return recorder.record(op, args, kwargs, op)
    except DataDependentOutputException:
        if op not in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default):
            raise
    with recorder:
        if op is aten.allclose.default:
            return _guarded(recorder, torch.isclose(*args, **kwargs).all())
        if op is aten.equal.default:
            return args[0].shape == args[1].shape and _guarded(recorder, torch.eq(*args).all())
        return _guarded(recorder, args[0].reshape(()) if args[0].dim() else args[0])


def _guarded(recorder: Recorder, tensor: Tensor) -> Any:
    """The tensor's value on the example batch, as `tolist` gives it."""
    variable = recorder.table.variable(tensor)
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    # A guard on a varying float would never hold twice.
    if not recorder.may_guard or (is_inexact and variable in recorder.varying()):
        raise NeedsPythonError(READS_A_VALUE)
    # The guard compares only bytes, so `int` specialises any dynamic dimension.
    sizes, fake = tuple(map(int, tensor.shape)), recorder.table.fake_of(tensor)
    kind = sizes, tensor.dtype
    value, data = recorder.read(
        kind, lambda: recorder.examples.run(lambda x: (x[0].tolist(), bytes_of(x[0])), [fake])
    )
    reason = _TOOK_ANOTHER_BRANCH if isinstance(value, bool) else _READ_ANOTHER_VALUE
    recorder.append_guard(tensor, data, reason.format(str(value)), recorder.place())
    recorder.guards[-1] = replace(recorder.guards[-1], key=recorder.key_of(kind), value=value)
    return value
