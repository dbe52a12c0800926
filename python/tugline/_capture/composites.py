"""Spells out those of torch's composite functions whose C++ cannot take a free size.

Each makes the calls that the C++ makes. If it does not, `generalise` refuses the capture.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tugline._capture.symbolic_kernels import symbolic_kernels

aten = torch.ops.aten

# oneDNN's number for the kind of cell.
_LSTM = 2
# By the number of dimensions that are resized. The other modes' gradients take no free size.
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
        # The other overload takes a packed sequence.
        if func is torch.lstm and not kwargs and not isinstance(args[1], Tensor):
            return _lstm(*args)
        if func is functional.interpolate and kwargs["mode"] == "nearest":
            return _nearest(args[0], kwargs["size"], kwargs["scale_factor"])
        return func(*args, **kwargs)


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
    """Through oneDNN. torch's other ways run ops for each element of the sequence."""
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
                # The C++ makes the second first.
                like = {"dtype": own[0].dtype, "layout": torch.strided, "device": x.device}
                own += [aten.zeros.default(w.shape, **like) for w in own[::-1]][::-1]
            results.append(aten.mkldnn_rnn_layer(x, *own, *start, direction == 1, [], *settings))
        outputs = [result[0] for result in results[-directions:]]
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
        if dropout and train and layer < layers - 1:
            x = torch.dropout(x, dropout, True)
    hidden, cell = (torch.stack([result[i] for result in results]) for i in (1, 2))
    return x.transpose(0, 1) if batch_first else x, hidden, cell
