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


def intercept(recorder: Recorder) -> None:
    attend = functional.scaled_dot_product_attention
    # Layers share their mask. It is held, so that no id is used twice.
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
    """True if it hides just the future, False if it hides nothing, and otherwise None."""
    if mask.dim() >= 2 and tuple(mask.shape[-2:]) == (queries, keys):
        causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
        if _holds(recorder, (mask == causal).all()):
            return True
    return False if _holds(recorder, mask.all()) else None


def _holds(recorder: Recorder, condition: Tensor) -> bool:
    run = recorder.examples.run
    if not recorder.read("mask", lambda: run(lambda values: bool(values[0]), [condition])):
        return False
    if recorder.table.sizes or recorder.table.variable(condition) in recorder.reading_inputs():
        recorder.append_guard(condition, b"\1", MASK_CHANGED, recorder.place())
    return True
