"""Decomposes the composite functions whose C++ treats a dynamic dimension differently.

Each decomposition makes the same calls as the C++. Otherwise `generalise` refuses the capture.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tugline._capture.recorder import Recorder
from tugline._capture.symbolic_kernels import symbolic_kernels

aten = torch.ops.aten

# oneDNN's number for the kind of cell.
_LSTM = 2
# The key is the number of resized dimensions. Other modes' gradients need static shapes.
_NEAREST = {
    1: aten.upsample_nearest1d.default,
    2: aten.upsample_nearest2d.default,
    3: aten.upsample_nearest3d.default,
}


@contextmanager
def decomposed() -> Iterator[None]:
    with _Composites(), symbolic_kernels():
        yield


class _Composites(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__getitem__ and _is_basic_index(*args):
            return _indexed(*args)
        # The other overload takes a packed sequence.
        if func is torch.lstm and not kwargs and not isinstance(args[1], Tensor):
            return _lstm(*args)
        if func is functional.interpolate and kwargs["mode"] == "nearest":
            return _nearest(args[0], kwargs["size"], kwargs["scale_factor"])
        return func(*args, **kwargs)


def _is_basic_index(x: Tensor, index: Any) -> bool:
    """Whether it is a valid tuple of integers, slices, None and an ellipsis."""

    def is_basic(item: Any) -> bool:
        if not isinstance(item, slice):
            return item is None or item is ... or type(item) in (int, SymInt)
        goes_forward = item.step is None or (type(item.step) is int and item.step > 0)
        return goes_forward and {type(item.start), type(item.stop)} <= {int, SymInt, type(None)}

    if type(index) is not tuple or not all(map(is_basic, index)):
        return False
    return _consumed_dims(index) <= x.dim() and sum(item is ... for item in index) <= 1


def _consumed_dims(index: tuple[Any, ...]) -> int:
    return sum(item is not None and item is not ... for item in index)


def _indexed(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    result, dim = x, 0
    for item in index:
        if item is ...:
            dim += x.dim() - _consumed_dims(index)
        elif item is None:
            result, dim = result.unsqueeze(dim), dim + 1
        elif isinstance(item, slice):
            result, dim = _sliced(result, dim, item), dim + 1
        else:
            result = result.select(dim, item)
    return aten.alias.default(x) if result is x else result


def _sliced(x: Tensor, dim: int, item: slice) -> Any:
    start = 0 if item.start is None else item.start
    stop = sys.maxsize if item.stop is None else item.stop
    step, is_dynamic = item.step or 1, isinstance(x.shape[dim], SymInt)
    reaches_the_end = (
        type(start) is type(stop) is int
        and step == 1
        and stop >= (sys.maxsize if is_dynamic else x.shape[dim])
    )
    # torch skips a `:` only on a static dimension. Its gradient would be a copy.
    if reaches_the_end and start == 0:
        return x
    recorder = Recorder.current()
    # A dynamic size is at least 2, so a shorter suffix needs no guard anyway.
    sizes = recorder.table.sizes if recorder and reaches_the_end and start < -2 else None
    if not (recorder and sizes and sizes.spans_windows(x.shape[dim])):
        return aten.slice.Tensor(x, dim, start, stop, step)
    recorder.fake_kernels[aten.slice.Tensor] = _infer_suffix
    try:
        return aten.slice.Tensor(x, dim, start, stop, step)
    finally:
        del recorder.fake_kernels[aten.slice.Tensor]


def _infer_suffix(x: Tensor, dim: int, start: int, *_: int) -> Tensor:
    """Infers `x[-n:]` with no guard on whether `x` is longer than `n`. The KV cache of a sliding
    window takes such a slice, and a training step never reads it.
    """
    sizes: list[Any] = list(x.shape)
    sizes[dim] = torch.sym_min(sizes[dim], -start)
    offset = x.storage_offset() + (x.shape[dim] - sizes[dim]) * x.stride(dim)
    return x.as_strided(sizes, x.stride(), offset)


def _nearest(x: Tensor, size: Any, scale: Any) -> Any:
    dims = x.dim() - 2
    sizes, scales = (v if isinstance(v, Sequence) else [v] * dims for v in (size, scale))
    if size is None:
        factors = (int(s) if s == int(s) else s for s in scales)
        sizes = [torch.sym_int(n * f) for n, f in zip(x.shape[2:], factors, strict=True)]
    return _NEAREST[dims](x, sizes, *scales)


def _lstm(
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Follows torch's oneDNN path. Its other paths run ops for each element of the sequence."""
    x = (x.transpose(0, 1) if batch_first else x).contiguous()
    hidden, cell = (tensor.contiguous() for tensor in state)
    directions, count = 2 if bidirectional else 1, 4 if has_biases else 2
    settings = _LSTM, hidden.shape[2], layers, has_biases, bidirectional, batch_first, train
    results: list[Sequence[Tensor]] = []
    for layer in range(layers):
        for direction in range(directions):
            index = len(results)
            own = list(weights[index * count : (index + 1) * count])
            start = hidden[index], cell[index]
            if not has_biases:
                # The C++ makes the second bias first.
                like = {"dtype": own[0].dtype, "layout": torch.strided, "device": x.device}
                own += [aten.zeros.default(w.shape, **like) for w in own[::-1]][::-1]
            results.append(aten.mkldnn_rnn_layer(x, *own, *start, direction == 1, [], *settings))
        outputs = [result[0] for result in results[-directions:]]
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
        if dropout and train and layer < layers - 1:
            x = torch.dropout(x, dropout, True)
    hidden, cell = (torch.stack([result[i] for result in results]) for i in (1, 2))
    return x.transpose(0, 1) if batch_first else x, hidden, cell
