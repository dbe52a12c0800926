"""Random models and losses, of ops that keep rows apart and ops that mix them."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models import Case
from whole_batch import assert_gives_the_whole_batchs_step, how_it_ran

WIDTH = 6
ROW_WISE = [
    lambda h, y: h.tanh() + y,
    lambda h, y: h.softmax(-1),
    lambda h, y: h.cumsum(1) / 3,
    lambda h, y: h.transpose(0, 1).contiguous().sin().transpose(0, 1),
    lambda h, y: h.reshape(-1, WIDTH).sigmoid().view(len(h), -1, WIDTH),
    lambda h, y: h.transpose(0, 1).reshape(-1, 2).flip(1).view(-1, len(h), WIDTH).transpose(0, 1),
    lambda h, y: (h @ y.mT).softmax(-1) @ h,
    lambda h, y: F.scaled_dot_product_attention(h[:, None], y[:, None], h[:, None])[:, 0],
    lambda h, y: F.layer_norm(h, (WIDTH,)) + torch.ones(len(h), 1, 1),
    lambda h, y: torch.cat([h, y]).tanh().chunk(2)[0],
    lambda h, y: h.clone().index_fill_(2, torch.tensor([1]), 0).mul_(y),
    lambda h, y: h.gather(2, y.argsort(2)),
    lambda h, y: h - h[torch.arange(len(h)), y[:, :, 0].argmax(1)][:, None],
]
MIXING = [
    lambda h, y: h - h.mean(0),
    lambda h, y: h / (1 + h.square().sum()).sqrt(),
    lambda h, y: h + h.roll(1, 0),
    lambda h, y: h.softmax(0),
    lambda h, y: h.cumsum(0) / len(h),
    lambda h, y: h * y.flip(0),
    lambda h, y: h + torch.arange(len(h))[:, None, None] / 9,
    lambda h, y: h[y[:, 0, 0].argsort()],
    lambda h, y: h.reshape(h.shape[1], len(h), WIDTH).transpose(0, 1),
    lambda h, y: torch.cat([h[:1].detach(), h[1:]]),
]
TERMS = [
    lambda h, y: h.square().mean(),
    lambda h, y: (h * y).sum() / 20,
    lambda h, y: F.smooth_l1_loss(h, y, reduction="sum") / h.numel(),
    lambda h, y: (h.square() * (y > 1)).sum() / (y > 1).sum(),
    lambda h, y: F.cross_entropy(h.mT, y.argmax(2).masked_fill(y[..., 0] > 0, -100)),
    lambda h, y: F.cross_entropy(h[:, 0], y[:, 0].argmax(1), torch.arange(1, WIDTH + 1).to(h)),
    lambda h, y: h.mean(0).square().sum(),
    lambda h, y: (h.square() * y.abs()).sum() / (1 + h.square().sum()),
    lambda h, y: (h.flatten(1) @ h.flatten(1).T).logsumexp(1).mean() / 9,
    lambda h, y: h.amax((1, 2)).std(),
]
COMBINATIONS = [
    lambda a, b: a + 0.3 * b,
    lambda a, b: a - b / 7,
    lambda a, b: a / (2 + b.square()),
    lambda a, b: a + b.detach() * a,
]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.ops = [chance.choice(MIXING if chance.random() < 0.12 else ROW_WISE) for _ in range(6)]
        self.terms = chance.choices(TERMS, k=2)
        self.combine = chance.choice(COMBINATIONS)

    def forward(self, x, y):
        for layer, first, second in zip(self.layers, self.ops[::2], self.ops[1::2], strict=True):
            x = second(first(layer(x), y), y)
        loss = self.combine(*(term(x, y) for term in self.terms))
        return loss + 0.01 * self.layers[0].weight.square().sum()


@pytest.mark.first(7)
@pytest.mark.parametrize("seed", range(40))
def test_a_step_is_that_of_the_whole_batch(seed):
    chance = random.Random(-seed)
    # Sizes that are equal by chance are the likeliest to mislead.
    shape = chance.choice([4, 6, 7, 12]), chance.choice([2, 4, 6]), WIDTH
    case = Case(
        lambda: RandomModel(seed).double(),
        lambda _: (torch.randn(shape).double(), torch.randn(shape).double()),
        lambda model, batch: model(*batch),
    )
    layout = {
        "stages": chance.choice([1, 1, 2, 3]),
        "micro_batches": chance.choice(["auto", 2, 3, 4]),
        "schedule": chance.choice(["1f1b", "gpipe", "zero_bubble"]),
        "numerics": chance.choice(["fast", "exact"]),
    }
    pipe = assert_gives_the_whole_batchs_step(case, tolerance=1e-7, **layout)
    if not set(case.model().ops) & set(MIXING):
        assert how_it_ran(pipe) != "uncut", pipe.plan
