"""Equivalents for library code whose own form would need a capture for each sequence length."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tugline.hf._patching import replaced

_TRL_KERNEL = "_ChunkedLogProbFunction"


def unfused_trl_head() -> AbstractContextManager[None]:
    """TRL's head loops over tiles of tokens to save memory, as micro-batches do here."""
    module = sys.modules.get("trl.trainer.utils")
    if (kernel := getattr(module, _TRL_KERNEL, None)) is None:
        return nullcontext()

    def apply(*args: Any) -> Any:
        # The two that must be None restrict or extend the tokens that are scored.
        match args:
            case (*usual, None, None, vocab_size) if len(usual) == 9:
                return _token_statistics(vocab_size, *usual)
        return kernel.apply(*args)

    return replaced(module, _TRL_KERNEL, SimpleNamespace(apply=apply))


def _token_statistics(
    vocab_size: int | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    _tile_size: int,
    softcap: float | None,
    scale: float,
    wanted: tuple[str, ...],
) -> tuple[Tensor | None, ...]:
    logits = nn.functional.linear(hidden, weight.to(hidden.dtype), bias)
    logits = (logits if vocab_size is None else logits[:, :vocab_size]).float()
    if scale != 1:
        logits = logits * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if temperature != 1:
        logits = logits / temperature
    log_probs = logits.log_softmax(-1)
    optional: dict[str, Callable[[], Tensor]] = {
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_probs.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == targets,
    }
    return (
        -nn.functional.nll_loss(log_probs, targets, reduction="none"),
        *(compute() if name in wanted else None for name, compute in optional.items()),
        None,
    )


@contextmanager
def neftune_for_any_length(handle: RemovableHandle) -> Iterator[None]:
    """transformers' hook reads the noise's size from a tensor."""
    hooks = handle.hooks_dict_ref()
    assert hooks is not None
    original, hooks[handle.id] = hooks[handle.id], _add_noise
    try:
        yield
    finally:
        if handle.id in hooks:
            hooks[handle.id] = original


def _add_noise(embedding: Any, _: object, output: Tensor) -> Tensor:
    if not embedding.training:
        return output
    length = torch.scalar_tensor(output.size(1), dtype=torch.float32)
    limit: Tensor = embedding.neftune_noise_alpha / math.sqrt(output.size(2)) * length.rsqrt()
    return output + (2 * torch.rand_like(output) - 1) * limit


def checkpointing_layers(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if vars(each).get("gradient_checkpointing") is True]


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """The pipeline's `recompute` takes its place."""
    with ExitStack() as stack:
        for layer in checkpointing_layers(model):
            stack.enter_context(replaced(layer, "gradient_checkpointing", False))
        yield
