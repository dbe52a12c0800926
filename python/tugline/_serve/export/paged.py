"""Captures a paged decoder, for a model that uses transformers' attention interface.

The model sees the new tokens of all sequences as one row, with their positions. Only attention
tells the sequences apart, so any other op that mixes tokens fails the check.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import CaptureError, Error
from tugline._base.native import core
from tugline._base.torch_private import disable_dispatch_modes
from tugline._capture.blocks import Message
from tugline._serve.export.check import agree, run_trace
from tugline._serve.export.model import Forward, Tensors
from tugline._serve.export.trace import Trace, trace

_NAME = "tugline_paged"
_INPUTS = {"input_ids", "attention_mask", "position_ids"}
# These baked arguments do not change the logits.
_HARMLESS = ("use_cache", "return_dict", "logits_to_keep", "output_")
# A mask is probed this far if the model has no limit of its own.
_PROBED_LENGTH = 1 << 20
# The sequence, the cached tokens and the new tokens of each chunk of the batch that is checked.
_CHECKED_CHUNKS = ((0, 0, 3), (1, 0, 1), (0, 3, 1), (1, 1, 5), (0, 4, 2))
# The attention of some models has these, and the paged op does not.
_UNSUPPORTED = ("position_bias", "head_mask", "alibi")


def paged_decoder_of(forward: Forward, max_length: int) -> tuple[Message, Trace] | None:
    """Returns the `Decoder` of messages/export.proto, unless the model cannot have a paged one."""
    model = forward.model
    transformers = sys.modules.get("transformers")
    if (
        transformers is None
        or not isinstance(model, transformers.GenerationMixin)
        or model.config.is_encoder_decoder
        or not {"input_ids"} <= forward.example.keys() <= _INPUTS
        or not all(v is None or k.startswith(_HARMLESS) for k, v in forward.baked.items())
        or "position_ids" not in inspect.signature(model.forward).parameters
        or model.get_output_embeddings() is None
    ):
        return None
    try:
        return _capture(forward, max_length)
    except Error:
        return None


@dataclass(frozen=True)
class _Mask:
    """Stands for a causal mask. Code that computes with it fails."""

    window: int


class _Attention:
    """The attention and mask functions that transformers calls during one forward pass."""

    def __init__(self, longest: int) -> None:
        self.layers = 0
        self._longest = longest

    def mask(self, *, mask_function: Callable[..., Tensor], **_: object) -> _Mask:
        with disable_dispatch_modes():
            return _Mask(self._window_of(mask_function))

    def _window_of(self, mask_function: Callable[..., Tensor]) -> int:
        keys, zero = torch.arange(self._longest, device="cpu"), torch.zeros((), device="cpu").long()
        window = int(mask_function(zero, zero, keys[-1], keys).sum())
        around = (0, 1, 2, window - 1, window, window + 1, 2 * window + 1, self._longest - 1)
        for query in (position for position in around if 0 <= position < self._longest):
            seen = (keys <= query) & (keys > query - window)
            if not torch.equal(mask_function(zero, zero, keys[query], keys), seen):
                raise CaptureError("its mask is neither causal nor a sliding window")
        return 0 if window == self._longest else window

    def attend(
        self, _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
    ) -> tuple[Tensor, None]:
        mask = args[0] if args else options.get("attention_mask")
        if not isinstance(mask, _Mask) or any(options.get(k) is not None for k in _UNSUPPORTED):
            raise CaptureError("its attention has a mask or a bias of its own")
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        softcap = options.get("softcap") or 0.0
        self.layers += 1
        output = torch.ops.tugline.paged_attention(
            query, key, value, self.layers - 1, scale, mask.window, softcap, options.get("s_aux")
        )
        return output, None


@functools.cache
def _define_op() -> None:
    core.register_kernels()

    @torch.library.register_fake("tugline::paged_attention")  # type: ignore[untyped-decorator]
    def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
        return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@contextmanager
def _attending_with(model: Any, attention: _Attention, rows: Tensor) -> Iterator[None]:
    """Meanwhile the model's head computes only those rows."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

    AttentionInterface.register(_NAME, attention.attend)
    AttentionMaskInterface.register(_NAME, attention.mask)
    found = (getattr(module, "config", None) for module in model.modules())
    configs = {id(each): each for each in found if isinstance(each, PreTrainedConfig)}
    with ExitStack() as stack:
        for config in configs.values():
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        for config in configs.values():
            config._attn_implementation = _NAME
        head = model.get_output_embeddings()
        stack.enter_context(head.register_forward_pre_hook(lambda _, x: x[0].index_select(1, rows)))
        yield


def _capture(forward: Forward, max_length: int) -> tuple[Message, Trace]:
    _define_op()
    model: Any = forward.model

    def step(feeds: Tensors) -> Tensors:
        attention = _Attention(max_length or _PROBED_LENGTH)
        ids, positions = feeds["input_ids"], feeds["position_ids"]
        # Without a mask, transformers would look for packed sequences in the positions.
        mask = torch.ones_like(ids, dtype=torch.bool)
        with _attending_with(model, attention, feeds["rows"]):
            output = model(
                input_ids=ids,
                position_ids=positions,
                attention_mask=mask,
                use_cache=False,
                return_dict=True,
            )
        if attention.layers == 0:
            raise CaptureError("it does not use the attention interface")
        return {"logits": output.logits[0]}

    def whole(ids: Tensor) -> Tensor:
        logits: Tensor = forward.eagerly(lambda: model(input_ids=ids, return_dict=True).logits)
        return logits

    length = max(past + count for _, past, count in _CHECKED_CHUNKS)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    sequences = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
    places = [(s, past + i) for s, past, count in _CHECKED_CHUNKS for i in range(count)]
    which, positions = torch.tensor(places).unbind(1)
    inputs = {
        "input_ids": sequences[which, positions][None],
        "position_ids": positions[None],
        "rows": torch.arange(2, len(places)),
    }
    names = {("input_ids", 1): "new", ("position_ids", 1): "new", ("rows", 0): "sampled"}
    traced = trace(forward, step, inputs, names)
    constraints = traced.constraints
    is_bounded = any(most for _, most in constraints.bounds.values())
    if constraints.specialised or constraints.conditions or is_bounded or traced.reads:
        raise CaptureError("it depends on the number or the values of the tokens")

    expected = whole(sequences)[which, positions]
    chunks = [(past, count, [sequence]) for sequence, past, count in _CHECKED_CHUNKS]
    feeds = [tensor.contiguous() for tensor in inputs.values()]
    first = [feeds[0][:, :1].clone(), feeds[1][:, :1].clone(), torch.tensor([0])]
    (logits,) = run_trace(traced, forward.weights, feeds, chunks)
    (alone,) = run_trace(traced, forward.weights, first, [(0, 1, [0])])
    if not (agree(traced, logits, expected[feeds[2]]) and agree(traced, alone, expected[:1])):
        raise CaptureError("its logits are not the model's")
    # The tolerance for 16 bits could hide a weak path from one sequence to another.
    changed = torch.where(which == 1, (feeds[0] + 1) % vocabulary, feeds[0])
    (again,) = run_trace(traced, forward.weights, [changed, *feeds[1:]], chunks)
    is_own = which[feeds[2]] == 0
    if not (torch.equal(logits[is_own], again[is_own]) or _only_routes_tokens(traced)):
        raise CaptureError("a sequence depends on the others in its batch")
    decoder = {"program": traced.program, "max_length": max_length, "is_paged": True}
    return decoder | {"vocabulary": vocabulary}, traced


def _only_routes_tokens(traced: Trace) -> bool:
    """An expert's rounding follows the number of its tokens. Hybrids mix them by a convolution."""
    types = {op["type"] for op in traced.program["ops"]}
    return "aten::topk" in types and "aten::convolution" not in types
