"""Sends the forward passes of an evaluation to a pipeline, and leaves the rest to the caller."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import CaptureError
from tugline._base.torch_private import tree_leaves, tree_map_only
from tugline._train.pipeline import Pipeline
from tugline.hf._patching import replaced
from tugline.hf._substitutes import unfused_trl_head


class PipelinedForward:
    def __init__(self, pipeline: Pipeline, model: nn.Module) -> None:
        self._pipeline, self._model = pipeline, model
        self._can_capture = True

    def installed(self, needs_only_loss: bool) -> AbstractContextManager[None]:
        """A call that a pipeline cannot make, as with a KV cache, runs on the caller's weights."""
        model = self._model
        local = model.forward

        @functools.wraps(local)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._can_capture and _is_inference(model, args, kwargs):
                batch = {"args": args, "kwargs": kwargs, "needs_only_loss": needs_only_loss}
                with replaced(model, "forward", local), suppress(CaptureError):
                    outputs, dims = self._pipeline.evaluate(batch, _outputs)
                    remaining = iter(dims)
                    return tree_map_only(Tensor, lambda t: t if next(remaining) else t[0], outputs)
                self._can_capture = False
            return local(*args, **kwargs)

        return replaced(model, "forward", forward)


def _is_inference(model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> bool:
    leaves = tree_leaves((args, kwargs))
    is_plain = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves)
    return is_plain and not (model.training or torch.is_grad_enabled() or kwargs.get("use_cache"))


def _outputs(model: nn.Module, batch: dict[str, Any]) -> tuple[Any, list[int]]:
    """Also returns each tensor's dimensions, because `evaluate` gives a 0-d tensor one."""
    with unfused_trl_head():
        outputs = model.forward(*batch["args"], **batch["kwargs"])
    if batch["needs_only_loss"] and isinstance(outputs, Mapping) and "loss" in outputs:
        outputs = {"loss": outputs["loss"]}
    return outputs, [leaf.dim() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
