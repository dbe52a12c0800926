"""Exports serve.py's models for ONNX Runtime."""

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache


class Encode(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Any:
        return self.model(input_ids=ids).last_hidden_state


class Decode(Encode):
    def forward(self, ids: Tensor, past: list[Tensor]) -> Any:  # type: ignore[override]
        cache: Any = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def export_onnx(job: str, model: Any, ids: Tensor, path: Path) -> None:
    dynamic = torch.export.Dim.DYNAMIC
    module, inputs, shapes = Encode(model), [ids], [{0: dynamic, 1: dynamic}]
    if job == "generate":
        config = model.config
        shape = 1, config.n_head, 5, config.n_embd // config.n_head
        past: Any = [torch.zeros(shape) for _ in range(2 * config.n_layer)]
        growing: Any = [{2: dynamic}] * len(past)
        module, inputs, shapes = Decode(model), [ids, past], [{1: dynamic}, growing]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(module.eval(), tuple(inputs), path, dynamic_shapes=shapes)
