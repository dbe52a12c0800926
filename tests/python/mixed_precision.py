"""A script that keeps its own master weights, and comparisons with it.

Run by itself, it checks the kernels that its environment chooses.
"""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, RMSprop
from torch.utils._pytree import tree_map_only

from models import RESNET, TIED, Case, Wired, class_loss, regression, sentences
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


def relu_mlp():
    return nn.Sequential(
        nn.Linear(16, 80), nn.ReLU(), nn.Linear(80, 80), nn.GELU(), nn.Linear(80, 16)
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 16), nn.LSTM(16, 50, batch_first=True)

    def forward(self, ids):
        return self.lstm(self.embed(ids))[0]


OWN_CASES = {
    "tied": TIED,
    "relu": regression(relu_mlp),
    "shared": regression(lambda: Wired(twice)),
    "convolutions": Case(
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.AvgPool2d(4), nn.Conv2d(8, 32, 3)),
            *(nn.Flatten(), nn.Linear(32, 5)),
        ),
        RESNET.batch,
        class_loss,
    ),
}


def assert_gradients_are_those_of_float32(case, dtype):
    half = in_dtype(case, dtype)
    model, [batch] = half.model(), half.batches(1)
    wide = copy.deepcopy(model).float()
    loss = case.loss_fn(wide, [t.float() if t.is_floating_point() else t for t in batch])
    loss.backward()
    truth = {name: p.grad for name, p in wide.named_parameters()}
    with pipeline(model, case.loss_fn, sgd(model.parameters()), stages=1, numerics="fast") as pipe:
        assert pipe.step(batch) == pytest.approx(loss.item(), rel=2e-2)
        found = {name: p.grad for name, p in model.named_parameters()}
    assert {gradient.dtype for gradient in found.values()} == {dtype}
    size = torch.cat([gradient.flatten() for gradient in truth.values()]).norm()
    assert distance(found, truth) < 8 * torch.finfo(dtype).eps * size


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, dtype in ("tied", BFLOAT16), ("convolutions", FLOAT16), ("relu", FLOAT16):
        assert_gradients_are_those_of_float32(OWN_CASES[name], dtype)
    # Here torch's own LSTM fails under autocast, so the script does without it.
    script = Script(lstm := Case(Recurrent, sentences, class_loss), pieces=1, autocast=None)
    assert_trains_like_the_script(lstm, script=script, stages=1)
