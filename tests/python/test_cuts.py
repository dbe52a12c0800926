"""Whatever crosses a cut keeps its meaning. Each model here has the layers a, b and c."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from models import RandomGraph, Wired, regression
from reference import assert_trains_like_the_plain_loop
from whole_batch import assert_gives_the_whole_batchs_step


def long_skip(m, x):
    first = m.a(x)
    return m.c(m.b(first).tanh()) + first + x


def masks_and_indices(m, x):
    h = m.a(x)
    order, positive = h.argsort(1), h > 0
    return m.c(m.b(h)).gather(1, order) * positive


def odd_views(m, x):
    h = m.a(x)
    views = h.t(), h[:, 1::2], h[:1].expand_as(h), h[:, :0], h.sum()
    out = m.c(m.b(h))
    return out + views[0].t() + views[1].repeat(1, 2) + views[2] + views[3].sum() + views[4]


def floats_without_a_gradient(m, x):
    h = m.a(x)
    with torch.no_grad():
        scale = h.abs().mean(1, keepdim=True)
    return m.c(m.b(h)) * scale + h.detach().half() + x.cos().double().float()


def empty_and_0d_of_every_kind(m, x):
    h = m.a(x)
    kept = (
        h.argmax(),
        (h > 0).any(),
        h.new_empty(0, 3, dtype=torch.int8),
        torch.view_as_complex(h[0, :2]),
    )
    return m.c(m.b(h)) * kept[1] + kept[0] / 50 + kept[2].sum() + kept[3].abs()


def complex_conjugate(m, x):
    spectrum = torch.fft.rfft(m.a(x)).conj()
    return torch.fft.irfft(spectrum * torch.fft.rfft(m.c(m.b(x))))


def write_through_a_view_after_the_cut(m, x):
    h = m.a(x)
    left = h[:, :8]
    left.add_(m.b(x)[:, 8:])
    return m.c(x) * h


def write_to_the_base_on_two_later_stages(m, x):
    h = m.a(x)
    right = h[:, 8:]
    h += m.b(x)
    h += m.c(x)
    return torch.cat([right, right.sin()], 1)


def absolute_offset(m, x):
    h = m.a(x)
    inner = h[1:]
    out = m.c(m.b(x))
    return out + inner.as_strided((16,), (1,), 4)


def reshape_in_place(m, x):
    h = m.a(x)
    other = m.b(x)
    return m.c(h.unsqueeze_(1) + other[:, None]).squeeze(1)


def module_called_on_every_stage(m, x):
    return m.a(m.c(m.a(m.b(m.a(x)))))


def batch_norm_called_on_two_stages(m, x):
    return m.norm(m.c(m.b(m.norm(m.a(x)))))


def buffer_written_early_and_read_late(m, x):
    h = m.a(x)
    m.mean.lerp_(h.detach().mean(0), 0.5)
    return m.c(m.b(h)) - m.mean


def buffer_read_early_and_written_late(m, x):
    out = m.c(m.b(m.a(x) - m.mean))
    m.mean.lerp_(out.detach().mean(0), 0.5)
    return out


def buffer_that_backward_reads(m, x):
    m.mean.add_(0.25)
    return m.c(m.b(m.a(x) * m.mean))


def buffer_that_is_rebound(m, x):
    h = m.a(x) * m.mean
    m.mean = 0.9 * m.mean + 0.1 * h.detach().mean(0)
    return m.c(m.b(h))


def weight_first_used_without_gradient(m, x):
    return m.c(m.b(m.a(x) @ m.c.weight.detach()))


def literals(m, x):
    scale = torch.tensor([0.5, -0.0] * 8)
    scale += 1
    return m.c(m.b(m.a(x) * scale).clamp(max=float("inf"))) * torch.tensor(2) + scale


def unused_layer(m, x):
    m.b(x)
    return m.c(m.a(x))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].sigmoid()


def custom_function(m, x):
    return m.c(Reverse.apply(m.b(Reverse.apply(m.a(x)))))


def checkpointed(m, x):
    return m.c(checkpoint(lambda h: m.b(m.a(h).tanh()).tanh(), x, use_reentrant=False))


def autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.c(m.b(m.a(x))).float()


def recurrent(m, x):
    return m.c(m.lstm(m.b(m.a(x)).view(-1, 4, 4))[0].flatten(1))


def wired(wiring):
    return regression(
        lambda: Wired(
            wiring,
            norm=nn.BatchNorm1d(16),
            mean=torch.ones(16),
            lstm=nn.LSTM(4, 4, batch_first=True),
        )
    )


WIRINGS = [
    long_skip,
    masks_and_indices,
    odd_views,
    floats_without_a_gradient,
    empty_and_0d_of_every_kind,
    complex_conjugate,
    write_through_a_view_after_the_cut,
    write_to_the_base_on_two_later_stages,
    absolute_offset,
    reshape_in_place,
    module_called_on_every_stage,
    batch_norm_called_on_two_stages,
    buffer_written_early_and_read_late,
    buffer_read_early_and_written_late,
    buffer_that_backward_reads,
    buffer_that_is_rebound,
    weight_first_used_without_gradient,
    literals,
    unused_layer,
    custom_function,
    checkpointed,
    autocast,
    recurrent,
]


MIXING_ROWS = [odd_views, empty_and_0d_of_every_kind, absolute_offset]


@pytest.mark.parametrize("wiring", MIXING_ROWS)
def test_what_mixes_rows_gives_the_whole_batchs_step(wiring):
    assert_gives_the_whole_batchs_step(wired(wiring), split=["b", "c"])


@pytest.mark.covering
@pytest.mark.parametrize("wiring", WIRINGS)
# These stray furthest from the order of the plain loop.
@pytest.mark.first(8)
@pytest.mark.parametrize("schedule", ["gpipe", "zero_bubble", "interleaved"])
def test_with_a_stage_for_each_layer(wiring, schedule):
    assert_trains_like_the_plain_loop(
        wired(wiring),
        make_optimizer=lambda p: torch.optim.AdamW(p, lr=0.01),
        accumulates=wiring in MIXING_ROWS,
        split="auto" if schedule == "interleaved" else ["b", "c"],
        schedule=schedule,
    )


@pytest.mark.first(3)
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_at_random_cuts(seed):
    chance = random.Random(seed)
    cuts = sorted(chance.sample(range(12), chance.randint(1, 3)))
    case = regression(lambda: RandomGraph(seed))
    assert_trains_like_the_plain_loop(
        case,
        case.batches(2, rows=10),
        split=[f"marks.{cut}" for cut in cuts] if seed % 3 else "auto",
        stages=len(cuts) + 1,
        schedule=chance.choice(["1f1b", "gpipe", "zero_bubble"]),
    )


@pytest.mark.first(4)
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_with_several_stages_on_a_rank(seed):
    chance = random.Random(seed)
    ranks, each = chance.choice([(2, 2), (2, 3), (3, 2), (1, 3)])
    cuts = sorted(chance.sample(range(12), ranks * each - 1))
    case = regression(lambda: RandomGraph(seed))
    assert_trains_like_the_plain_loop(
        case,
        case.batches(2, rows=10),
        split=[f"marks.{cut}" for cut in cuts],
        stages=ranks,
        schedule="interleaved",
    )
