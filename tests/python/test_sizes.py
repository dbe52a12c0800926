"""Results whose size depends on the data. It differs from piece to piece in all of these."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models import MLP, Wired, regression
from reference import Twins, assert_trains_like_the_plain_loop, pieces_of, pipeline, plain_step, sgd
from whole_batch import assert_gives_the_whole_batchs_step, count_captures


def masked_mean(m, x):
    h = m.a(x)
    chosen = h[h > 0]
    return m.c(m.b(h)) + chosen.mean() + x.masked_select(x < 0).sum()


def rows_through_two_stages(m, x):
    h = m.a(x)
    keep = x[:, 0] > 0
    out = torch.zeros_like(h)
    out[keep] = m.c(m.b(h[keep]).relu())
    return out + h


def experts(m, x):
    h = m.a(x)
    out = torch.zeros_like(h)
    for number, expert in enumerate((m.b, m.c)):
        (rows,) = torch.where(h[:, :2].argmax(1) == number)
        out.index_add_(0, rows, expert(h[rows]) * h[rows, number, None].sigmoid())
    return out


def arithmetic_on_a_size(m, x):
    places = (x > 0).nonzero()
    chosen = m.b(m.a(x))[places[:, 0], places[:, 1]]
    count = chosen.shape[0]
    ramp = torch.arange(count) / count
    pairs = torch.cat([chosen, chosen * ramp]).view(2, count)[:, : count // 2]
    return m.c(x) + pairs.sum() / (count + 1) * (1.5 / count)


def distinct_values(m, x):
    values, counts = x.round().unique(return_counts=True)
    return m.c(m.b(m.a(x) * values.repeat_interleave(counts).std())) / values.numel()


def loss_on_some_rows(m, x):
    h = m.a(x).view(-1, 4).repeat(1, 4)
    keep = x.view(-1, 4)[:, 0] > -1
    labels = x.view(-1, 4).argmax(1)
    return F.cross_entropy(m.c(m.b(h[keep])), labels[keep]) * x


def convolution_of_some_rows(m, x):
    images = m.b(m.a(x))[x[:, 0] > 0].view(-1, 1, 4, 4)
    return m.c(x) + m.conv(images).square().sum() / 100


def wired(wiring):
    return regression(lambda: Wired(wiring, conv=nn.Conv2d(1, 32, 3)))


WIRINGS = [
    masked_mean,
    rows_through_two_stages,
    experts,
    arithmetic_on_a_size,
    distinct_values,
    loss_on_some_rows,
    convolution_of_some_rows,
]


@pytest.mark.first(3)
@pytest.mark.parametrize("wiring", WIRINGS)
def test_one_capture_gives_the_bits_of_the_plain_loop(wiring):
    twins = assert_trains_like_the_plain_loop(wired(wiring), accumulates=True, split=["b", "c"])
    assert len(twins.pipe._programs._programs) == 1


@pytest.mark.first(3)
@pytest.mark.parametrize("wiring", WIRINGS)
def test_the_whole_batch(wiring):
    assert count_captures(assert_gives_the_whole_batchs_step(wired(wiring), stages=2)) == 1


@pytest.mark.parametrize("wiring", [experts, arithmetic_on_a_size])
def test_recomputation_repeats_the_sizes(wiring):
    assert_trains_like_the_plain_loop(
        wired(wiring), accumulates=True, schedule="zero_bubble", recompute=True
    )


@pytest.mark.parametrize("wiring", [experts, convolution_of_some_rows])
def test_fast_kernels_take_any_size(wiring, monkeypatch):
    monkeypatch.setenv("TUGLINE_MATMUL", "onednn")
    case = wired(wiring)
    model, plain = case.model(), case.model()
    optimizer = sgd(plain.parameters())
    with pipeline(model, case.loss_fn, sgd(model.parameters()), numerics="fast") as pipe:
        for batch in case.batches():
            pipe.step(micro_batches=pieces_of(batch))
            plain_step(plain, case.loss_fn, optimizer, batch, 4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def branch_on_a_size(m, x):
    return m.c(m.b(m.a(x))) * (2 if x[x > 50].numel() else 1)


def squeeze_of_a_size(m, x):
    return m.c(m.b(m.a(x))) + x[x[:, 0] > 50].squeeze().sum(0)


@pytest.mark.first(1)
@pytest.mark.parametrize("wiring", [branch_on_a_size, squeeze_of_a_size])
def test_what_depends_on_such_a_size_is_guarded(wiring):
    first, odd, last = MLP.batches(3)
    odd[0][-1, 0] = 100
    with Twins(wired(wiring), accumulates=True) as twins:
        for batch in (first, odd, last):
            twins.step(batch)
