"""Kernels for the composite operators whose C++ specialises a symbolic size before torch 2.13.

They sit in the dispatcher, because torch's own C++ calls `matmul` too, as in `linear` and
attention, and because no torch function mode is on while a checkpoint is recomputed. Each makes the
calls that the C++ makes. If it does not, `generalise` refuses the capture.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from tugline._base.torch_private import (
    DisableTorchFunction,
    DispatchKey,
    DispatchKeySet,
    OpOverload,
    enable_pre_dispatch,
    has_symbolic_sizes,
    reduction_number,
)
from tugline._capture.recorder import Recorder

aten = torch.ops.aten

ARE_NEEDED = TorchVersion(torch.__version__) < "2.13"

# This key is dispatched before autograd, and only on a thread that enables it.
_KEY = DispatchKey.PreDispatch
_MEAN, _SUM = reduction_number("mean"), reduction_number("sum")


@contextmanager
def symbolic_kernels() -> Iterator[None]:
    """Enables the kernels on this thread."""
    if not ARE_NEEDED:
        yield
        return
    _register()
    with enable_pre_dispatch():
        yield


@functools.cache
def _register() -> torch.library.Library:
    """Runs once, as other threads may be in the dispatcher. The cache keeps the library alive."""
    library = torch.library.Library("aten", "IMPL")
    for op, kernel in (
        (aten.matmul.default, matmul),
        (aten.cross_entropy_loss.default, cross_entropy),
    ):
        library.impl(op, functools.partial(_dispatch, op, kernel), _KEY.name, with_keyset=True)
    return library


def _dispatch(op: OpOverload, kernel: Callable[..., Any], keys: DispatchKeySet, *args: Any) -> Any:
    with DisableTorchFunction():
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        is_ours = Recorder.current() and any(map(has_symbolic_sizes, tensors))
        # Autocast calls the operator again, with the cast tensors and with itself turned off.
        if is_ours and not torch.is_autocast_enabled(tensors[0].device.type):
            result = kernel(*args)
            if result is not NotImplemented:
                return result
        return op.redispatch(keys.remove(_KEY), *args)


def matmul(left: Tensor, right: Tensor) -> Any:
    """Returns NotImplemented without batch dimensions, because the C++ then reads no size."""
    ranks = left.dim(), right.dim()
    if min(ranks) == 0 or max(ranks) <= 2:
        return NotImplemented
    if ranks[1] <= 2 and (right.requires_grad or _has_even_rows(left)):
        return _folded(left, right)
    if ranks[0] < ranks[1]:
        # torch transposes once to decide, and once more to multiply.
        rows = right.mT
        if ranks[0] == 1 and (left.requires_grad or _has_even_rows(rows)):
            return _folded(right.mT, left)
        if ranks[0] == 2 and left.requires_grad:
            return _folded(right.mT, left.t()).mT.contiguous()
    if ranks == (3, 3) and left.shape[0] != right.shape[0]:
        # Under a dispatch mode torch does this whether or not a gradient is wanted.
        if left.shape[0] == 1:
            return matmul(left.squeeze(0), right)
        if right.shape[0] == 1:
            return matmul(left, right.squeeze(0))
    return _batched(left, right)


def _has_even_rows(x: Tensor) -> bool:
    """Whether one stride leads from each row to the next, through all leading dimensions."""
    sizes, strides = x.shape, x.stride()
    inner = range(1, x.dim() - 1)
    return x.numel() == 0 or all(strides[dim - 1] == strides[dim] * sizes[dim] for dim in inner)


def _folded(batch: Tensor, factor: Tensor) -> Any:
    """Multiplies all rows of the batch by a matrix or a vector in one call."""
    *leading, width = batch.shape
    rows = batch.reshape(math.prod(leading), width)
    product = rows.mm(factor) if factor.dim() == 2 else rows.mv(factor)
    return aten._unsafe_view.default(product, [*leading, *factor.shape[1:]])


def _batched(left: Tensor, right: Tensor) -> Any:
    leading = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])

    def stacked(x: Tensor, *sizes: int) -> Tensor:
        return x.expand(*leading, *sizes).reshape(math.prod(leading), *sizes)

    # Each is empty for a vector.
    rows, columns = left.shape[-2:-1], right.shape[-2:][1:]
    first = stacked(left, *(rows or [1]), left.shape[-1])
    second = stacked(right, *right.shape[-2:])
    product = first.bmm(second) if columns else first.bmm(second.unsqueeze(2)).squeeze(-1)
    return aten._unsafe_view.default(product, [*leading, *rows, *columns])


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """Handles a target of probabilities. Class indices and invalid arguments go to the C++."""
    if logits.dim() < 2 or logits.dim() != target.dim() or logits.shape != target.shape:
        return NotImplemented
    classes = logits.shape[1]
    is_valid = target.is_floating_point() and ignore_index < 0 and smoothing <= 1
    if not is_valid or logits.numel() == 0 or (weight is not None and weight.shape != (classes,)):
        return NotImplemented
    terms = logits.log_softmax(1, logits.dtype)
    if smoothing > 0:
        target = aten.add.Scalar(aten.mul.Scalar(target, 1 - smoothing), smoothing / int(classes))
    if weight is not None:
        weight = weight.view(1, classes, *[1] * (logits.dim() - 2))
    terms = terms * target if weight is None else terms * target * weight
    if reduction == _MEAN:
        return aten.div.Scalar(-terms.sum(), logits.numel() // classes)
    return -(terms.sum() if reduction == _SUM else terms.sum(1))
