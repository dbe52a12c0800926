"""Records torch.nn's recurrent modules as cuDNN's op, whose way in torch's C++ reads addresses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.torch_private import RNN_FUNCTIONS
from tugline._capture import patches
from tugline._capture.recorder import Recorder

aten = torch.ops.aten

# cuDNN's numbers for the kinds of cell.
_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
_TORCHS_FUNCTIONS = getattr(*RNN_FUNCTIONS)


def intercept(recorder: Recorder) -> None:
    recorder.fake_kernels[aten._cudnn_rnn.default] = _forward_results
    recorder.fake_kernels[aten._cudnn_rnn_backward.default] = _backward_results
    flatten = nn.RNNBase.flatten_parameters

    def flatten_unless_recorded(module: nn.RNNBase) -> None:
        if Recorder.current() is None:
            flatten(module)

    patches.replace(nn.RNNBase, "flatten_parameters", flatten_unless_recorded)
    patches.replace(*RNN_FUNCTIONS, _Functions())


class _Functions:
    def __getattr__(self, name: str) -> Any:
        function = getattr(_TORCHS_FUNCTIONS, name)
        if name not in _MODES or Recorder.current() is None:
            return function
        return functools.partial(_by_cudnn_if_torch_would, function, _MODES[name])


def _by_cudnn_if_torch_would(function: Callable[..., Any], mode: int, x: Tensor, *rest: Any) -> Any:
    # The other overload takes a packed sequence.
    is_padded = isinstance(rest[2], bool)
    if not (is_padded and x.is_cuda and torch.backends.cudnn.enabled):
        return function(x, *rest)
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return function(x, *rest)
    state, weights, *settings = rest
    tensors = [x, *([state] if isinstance(state, Tensor) else state), *weights]
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        dtype = _autocast_dtype(x.device)
        tensors = [tensor.to(dtype) for tensor in tensors]
    first_weight = len(tensors) - len(weights)
    with torch.autocast("cuda", enabled=False):
        return _layers(mode, tensors[0], tensors[1:first_weight], tensors[first_weight:], *settings)


def _autocast_dtype(device: torch.device) -> torch.dtype:
    """Older versions of torch take float16, whatever was asked for, so we try this one."""
    with Recorder.unrecorded():
        x = torch.empty(1, 1, 1, dtype=torch.float32, device=device)
        # Autocast leaves these alone, and so does not ask cuDNN to pack them.
        weights = [x[0].double()] * 2
        settings: Any = _MODES["rnn_tanh"], 1, 0, 1, False, 0.0, False, False, [], None
        output: Tensor = aten._cudnn_rnn.default(x, weights, 2, None, x, None, *settings)[0]
    return output.dtype


def _layers(
    mode: int,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """cuDNN's own dropout has a state that no seed reaches, so ours goes between the layers."""
    calls = layers if dropout and train else 1
    count, rows = len(weights) // calls, state[0].shape[0] // calls
    stride = len(weights) // state[0].shape[0]
    # An LSTM's projection makes its hidden state narrower than its cell.
    width, hidden_width = state[-1].shape[2], state[0].shape[2]
    sizes = width, 0 if hidden_width == width else hidden_width, layers // calls
    settings: Any = mode, *sizes, False, 0.0, train, bidirectional, [], None
    x = (x.transpose(0, 1) if batch_first else x).contiguous()
    ends = []
    for call in range(calls):
        hidden, cell = [*(s[call * rows :][:rows].contiguous() for s in state), None][:2]
        own = weights[call * count : (call + 1) * count]
        x = torch.dropout(x, dropout, True) if call else x
        x, *end = aten._cudnn_rnn.default(x, own, stride, None, hidden, cell, *settings)
        ends.append(end[: len(state)])
    joined = (torch.cat(parts) if calls > 1 else parts[0] for parts in zip(*ends, strict=True))
    return x.transpose(0, 1) if batch_first else x, *joined


def _forward_results(
    x: Tensor, weights: Any, stride: int, flat: None, hidden: Tensor, cell: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """The last two are cuDNN's own, and their sizes matter to no other op."""
    directions = 2 if settings[7] else 1
    return (
        x.new_empty(*x.shape[:2], directions * hidden.shape[2]),
        hidden.new_empty(hidden.shape),
        x.new_empty(0 if cell is None else cell.shape),
        x.new_empty(0, dtype=torch.uint8),
        x.new_empty(0),
    )


def _backward_results(
    x: Tensor, weights: Sequence[Tensor], stride: int, flat: Tensor, *rest: Any
) -> tuple[Any, ...]:
    (hidden, cell), wanted = rest[:2], rest[-1]
    gradients = (
        like.new_empty(like.shape) if is_wanted and like is not None else None
        for like, is_wanted in zip((x, hidden, cell), wanted, strict=False)
    )
    return *gradients, [weight.new_empty(weight.shape) for weight in weights if wanted[3]]
