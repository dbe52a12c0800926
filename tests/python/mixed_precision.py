"""A script that keeps its own master weights, and comparisons with it."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, RMSprop
from torch.utils._pytree import tree_map_only

from models import Case
from reference import distance, pieces_of, pipeline, rows_of, sgd

BFLOAT16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32
MASTER = "tugline_master"
MIXED = {"precision": "bfloat16"}
OPTIMIZERS = {
    "adamw": partial(AdamW, lr=1e-3),
    "sgd": sgd,
    "python": partial(RMSprop, lr=1e-3, momentum=0.5),
    "amsgrad": partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "nesterov": partial(SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": partial(SGD, lr=0.01, momentum=0.9, dampening=0.5, maximize=True),
}


def in_dtype(case, dtype):
    def batch(rows):
        cast = lambda t: t.to(dtype) if t.is_floating_point() else t  # noqa: E731
        return tree_map_only(torch.Tensor, cast, case.batch(rows))

    return Case(lambda: case.build().to(dtype), batch, case.loss_fn)


class Script:
    """Mixed precision by hand: the optimiser gets a float32 copy of each trained parameter."""

    def __init__(self, case, make_optimizer=sgd, pieces=4, clip=None, autocast="cpu", device="cpu"):
        self.model, self.loss_fn = case.model().to(device), case.loss_fn
        self.pieces, self.clip, self.autocast = pieces, clip, autocast
        named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
        self.masters = {name: p.detach().float().clone() for name, p in named}
        self.pairs = [(p, self.masters[name]) for name, p in named]
        self.optimizer = make_optimizer(list(self.masters.values()))

    def step(self, batch):
        self.optimizer.zero_grad()
        total = 0.0
        for piece in pieces_of(batch, self.pieces):
            with torch.autocast(self.autocast, BFLOAT16) if self.autocast else nullcontext():
                loss = self.loss_fn(self.model, piece) * (rows_of(piece) / rows_of(batch))
            loss.backward()
            total += loss.item()
            for p, master in self.pairs:
                gradient, p.grad = p.grad.float(), None
                master.grad = gradient if master.grad is None else master.grad + gradient
        if self.clip:
            nn.utils.clip_grad_norm_(self.masters.values(), self.clip)
        self.optimizer.step()
        with torch.no_grad():
            for p, master in self.pairs:
                p.copy_(master)
        return total


def masters_of(model, optimizer):
    named = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: optimizer.state[p].get(MASTER, p).detach().cpu() for name, p in named}


def train(case, make_optimizer=sgd, steps=3, **keywords):
    model = case.model()
    optimizer = make_optimizer(model.parameters())
    with pipeline(model, case.loss_fn, optimizer, **MIXED | keywords) as pipe:
        losses = [pipe.step(batch) for batch in case.batches(steps)]
    return model, optimizer, losses


def assert_trains_like_the_script(
    case, make_optimizer=sgd, tolerance=0.05, script=None, **keywords
):
    """The tolerance is a part of how far the weights have come. bfloat16 has 8 bits."""
    script = script or Script(case, make_optimizer, 1, keywords.get("clip_grad_norm"))
    start = {name: master.cpu().clone() for name, master in script.masters.items()}
    device = next(script.model.parameters()).device
    moved = [tree_map_only(torch.Tensor, lambda t: t.to(device), b) for b in case.batches(3)]
    expected = [script.step(batch) for batch in moved]
    model, optimizer, losses = train(case, make_optimizer, **{"numerics": "fast"} | keywords)
    assert losses == pytest.approx(expected, rel=2e-2)
    truth = {name: master.cpu() for name, master in script.masters.items()}
    assert distance(masters_of(model, optimizer), truth) < tolerance * distance(start, truth)
    return model


def twice(model, x):
    return model.a(model.c(model.b(model.a(x).relu()).sigmoid()))
