"""Exports run.py's model for ONNX Runtime."""

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


class Encode(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Any:
        return self.model(input_ids=ids).last_hidden_state


def export_onnx(model: Any, ids: Tensor, path: Path) -> None:
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(Encode(model).eval(), (ids,), path, dynamic_shapes=shapes)
