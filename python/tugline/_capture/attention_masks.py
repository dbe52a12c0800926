"""Leaves out an attention mask that hides nothing, or only the future, and guards that it does.

CUDA's fastest kernels take no mask. Libraries drop such masks themselves, by their values, but not
when they see that they are being traced.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tugline._base.torch_private import version_of
from tugline._capture import patches
from tugline._capture.recorder import Recorder

MASK_CHANGED = "this attention mask hides more than it did when it was captured"
# A CPU takes seconds for a larger mask, which may not even fit in its memory.
_MAX_ELEMENTS_READ_FOR_A_PLAN = 1 << 24


def intercept(recorder: Recorder) -> None:
    attend = functional.scaled_dot_product_attention
    # Layers share a mask. Each entry holds its tensor, so that no id is reused.
    known: dict[tuple[int, int], tuple[Tensor, bool | None]] = {}

    def attend_without_mask(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        mask = attn_mask
        is_ours = Recorder.current() is recorder and recorder.is_unconditional()
        if is_ours and mask is not None and mask.dtype == torch.bool and not is_causal:
            name = recorder.table.variable(mask), version_of(mask)
            if name not in known:
                known[name] = mask, _causality(recorder, mask, query.shape[-2], key.shape[-2])
            if (causality := known[name][1]) is not None:
                mask, is_causal = None, causality
        return attend(query, key, value, mask, dropout_p, is_causal, **options)

    patches.replace(functional, "scaled_dot_product_attention", attend_without_mask)


def _causality(recorder: Recorder, mask: Tensor, queries: int, keys: int) -> bool | None:
    """Returns True for a causal mask, False for one that hides nothing, and otherwise None."""
    # The cost of attention is the same for either answer, and such a program never runs.
    is_assumed = recorder.target.lacks_gpus and mask.numel() > _MAX_ELEMENTS_READ_FOR_A_PLAN
    if mask.dim() >= 2 and tuple(mask.shape[-2:]) == (queries, keys):
        causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
        if _holds(recorder, (mask == causal).all(), is_assumed):
            return True
    return False if _holds(recorder, mask.all(), is_assumed) else None


def _holds(recorder: Recorder, condition: Tensor, is_assumed: bool) -> bool:
    run = recorder.examples.run
    if not recorder.read("mask", lambda: is_assumed or run(lambda x: bool(x[0]), [condition])):
        return False
    if recorder.table.sizes or recorder.table.variable(condition) in recorder.reading_inputs():
        recorder.append_guard(condition, b"\1", MASK_CHANGED, recorder.place())
    return True
