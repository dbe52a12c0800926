"""Rotary position embeddings whose frequencies depend on the length of the sequence.

LongRoPE has one set of frequencies up to the length that the model was first trained for, and
another beyond it. Dynamic RoPE has a new set for each greater length, and is served up to there.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tugline._serve.export.assertions import require
from tugline._serve.export.model import Forward


@dataclass
class _Rope:
    module: Any
    # A module may have frequencies for each type of layer.
    layer_type: str | None
    is_dynamic: bool

    @property
    def buffer(self) -> str:
        return f"{self.layer_type}_inv_freq" if self.layer_type else "inv_freq"

    @property
    def original_length(self) -> int:
        if self.is_dynamic:
            return int(self.module.original_max_seq_len)
        parameters = self.module.config.rope_parameters
        own = parameters[self.layer_type] if self.layer_type else parameters
        return int(own["original_max_position_embeddings"])


def dynamic_limit(model: nn.Module) -> int:
    """Returns the most tokens for which dynamic RoPE keeps its frequencies, or 0 without it."""
    return min((rope.original_length for rope in _ropes(model) if rope.is_dynamic), default=0)


def length_ranges(model: nn.Module, longest: int) -> list[range]:
    """Splits the lengths up to `longest` where the frequencies change."""
    longest = min(longest, dynamic_limit(model) or longest)
    ends = sorted({min(rope.original_length, longest) for rope in _ropes(model)} | {longest})
    return [range(start + 1, end + 1) for start, end in zip([0, *ends], ends, strict=False)]


@contextmanager
def frequencies_for(forward: Forward, length: int) -> Iterator[None]:
    """The model takes the frequencies of a sequence of that length, whatever it is given."""
    with ExitStack() as stack:
        for rope in _ropes(forward.model):
            _fix(stack, forward, rope, length)
        yield


@contextmanager
def within_dynamic_limit(forward: Forward) -> Iterator[None]:
    """Dynamic RoPE keeps its first frequencies, and a program refuses positions beyond them."""
    limit = dynamic_limit(forward.model)

    def check(_: nn.Module, args: Any, kwargs: Any) -> None:
        positions = args[1] if len(args) > 1 else kwargs["position_ids"]
        require(positions < limit, f"with dynamic RoPE, a position must be below {limit}")

    with ExitStack() as stack:
        for rope in _ropes(forward.model):
            if rope.is_dynamic:
                _fix(stack, forward, rope, 1)
                stack.enter_context(rope.module.register_forward_pre_hook(check, with_kwargs=True))
        yield


def _ropes(model: nn.Module) -> list[_Rope]:
    found = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            rope = _Rope(module, layer_type, kind == "dynamic")
            if kind in ("dynamic", "longrope") and hasattr(module, rope.buffer):
                found.append(rope)
    return found


def _fix(stack: ExitStack, forward: Forward, rope: _Rope, length: int) -> None:
    module, kinds = rope.module, rope.module.rope_type
    own = getattr(module, rope.buffer)

    def frequencies() -> Tensor:
        options = {"layer_type": rope.layer_type} if rope.layer_type else {}
        module(torch.zeros(1), torch.tensor([[0 if rope.is_dynamic else length - 1]]), **options)
        return torch.clone(getattr(module, rope.buffer))

    values = forward.eagerly(frequencies).tolist()

    # As a literal they become a constant, which may differ from one program to the next.
    def enter(*_: Any) -> None:
        setattr(module, rope.buffer, torch.tensor(values, dtype=own.dtype))

    def leave(*_: Any) -> None:
        setattr(module, rope.buffer, own)

    stack.callback(setattr, module, "rope_type", kinds)
    module.rope_type = kinds | {rope.layer_type: "default"} if rope.layer_type else "default"
    stack.enter_context(module.register_forward_pre_hook(enter))
    stack.enter_context(module.register_forward_hook(leave, always_call=True))
