"""Prints, as JSON, what each script's capture records for CUDA. It needs a GPU, or mock_cuda.c."""

import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import library_models
from models import MLP, RESNET, Case, Wired, class_loss, regression, sentences
from tugline._base.native import core
from tugline._storage.weights.weights import Weights
from tugline._train.optimizers import for_stages
from tugline._train.options import pipeline_settings
from tugline._train.programs import Programs, Purpose
from tugline._train.state import StateMirror


class Planner(core.Planner):
    def add_program(self, program):
        variables = program["variables"]
        self.ops = [
            {
                "type": op["type"].removeprefix("aten::"),
                "dtypes": [
                    variables[r["variable"]]["dtype"] for r in op["results"] if "variable" in r
                ],
                "is_random": bool(op.get("random_ordinal")),
                "devices": [each["device"] for each in op["arguments"] if "device" in each],
            }
            for op in program["ops"]
        ]
        return super().add_program(program)


def ops_of(case, home, autocast=None, **layout):
    def loss_fn(model, batch):
        with torch.autocast(autocast or "cuda", torch.bfloat16, enabled=autocast is not None):
            return case.loss_fn(model, batch)

    # The mock has no cuDNN, which would pack an LSTM's weights.
    with torch.backends.cudnn.flags(enabled=False):
        model = case.model().to(home)
    batch = tree_map_only(torch.Tensor, lambda t: t.contiguous().to(home), case.batches(1)[0])
    options = None, "auto", "auto", "auto", "fast", 0, None, 30, None, False
    settings = pipeline_settings(model, *options, device="cuda", **layout)
    planner = Planner(settings.planner)
    optimizer = for_stages(torch.optim.AdamW(model.parameters()), model, False)
    state = StateMirror(None, optimizer, Weights(model, None), settings)
    programs = Programs(planner, model, loss_fn, optimizer, state, settings, Purpose.TRAINING)
    programs.for_step([batch], False)
    assert {parameter.device.type for parameter in model.parameters()} == {home}
    return planner.ops


def sharded_ops_of(case, autocast):
    """Returns the names of the ops of a tensor-parallel rank."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, TUGLINE_DUMP_PASSES=folder):
            ops_of(case, "cuda", autocast, tensor_parallel=2)
        listing = max(Path(folder).glob("*-bypass_identities.txt")).read_text()
    return re.findall(r"::(\w+)[\w.]*\(", listing)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.attention = nn.MultiheadAttention(64, 2, dropout=0.1, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids) + torch.arange(64, device=ids.device)
        return self.norm(self.attention(x, x, x, need_weights=False)[0])


def checkpointed(model, x):
    return checkpoint(lambda h: model.b(h).softmax(-1), model.a(x), use_reentrant=False)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2))


CASES = {
    "attention": Case(Attending, sentences, class_loss),
    "checkpoint": regression(lambda: Wired(checkpointed)),
    "gpt2": library_models.language_model(gpt2, lambda rows: dict(library_models.tokens(rows))),
    "lstm": library_models.CASES["lstm"],
    "mlp": MLP,
    "resnet": RESNET,
}

if __name__ == "__main__":
    ways = [("cuda", None), ("cuda", "cuda"), ("cpu", "cuda"), ("cpu", "cpu")]
    found = {
        f"{name}, on {home}, autocast {autocast}": ops_of(case, home, autocast)
        for name, case in CASES.items()
        for home, autocast in ways
    }
    for autocast in (None, "cuda"):
        found[f"gpt2, sharded, autocast {autocast}"] = sharded_ops_of(CASES["gpt2"], autocast)
    print(json.dumps(found))
