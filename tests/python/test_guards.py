"""What Python reads from a tensor is captured as it was, and every step checks that it still is."""

import inspect

import pytest
import torch
from torch import nn

import tugline
from models import MLP, Wired, regression, regression_loss
from reference import Twins, assert_trains_like_the_plain_loop, pipeline, sgd
from whole_batch import assert_gives_the_whole_batchs_step


def layer_drop_at_rate_0(m, x):
    for layer in (m.a, m.b, m.c):
        if torch.rand([]) >= 0.0:
            x = layer(x)
    return x


def checks_of_activations(m, x):
    h = m.b(m.a(x))
    assert h.isfinite().all()
    assert h.abs().sum()
    assert torch.allclose(h.softmax(1).sum(1), torch.ones(len(h)))
    assert not torch.equal(h, x)
    return m.c(h)


def check_inside_torch(m, x):
    return m.c(m.b(x)) + torch.distributions.Normal(m.a(x), 1.0).log_prob(x)


def numbers_from_buffers(m, x):
    left, right = m.a(x).split(m.widths.tolist(), 1)
    return m.c(m.b(torch.cat([right, left], 1))) * m.scale.item()


def value_after_a_write_through_a_view(m, x):
    flags = torch.zeros_like(x)
    before = flags.sum()
    flags[0].add_(1)
    assert flags.sum() == 16
    assert before == 0
    return m.c(m.b(m.a(x)))


def check_in_the_backward_pass(m, x):
    h = m.a(x)
    h.register_hook(lambda gradient: gradient * 2 if gradient.isfinite().all() else None)
    return m.c(m.b(h))


def wired(wiring):
    return regression(
        lambda: Wired(
            wiring, norm=nn.BatchNorm1d(16), scale=torch.tensor([0.3]), widths=torch.tensor([5, 11])
        )
    )


@pytest.mark.parametrize(
    "wiring",
    [
        layer_drop_at_rate_0,
        checks_of_activations,
        check_inside_torch,
        numbers_from_buffers,
        value_after_a_write_through_a_view,
        check_in_the_backward_pass,
    ],
)
def test_a_read_that_always_gives_the_same(wiring):
    mixes_rows = wiring in (checks_of_activations, value_after_a_write_through_a_view)
    assert_trains_like_the_plain_loop(wired(wiring), stages=3, accumulates=mixes_rows)


@pytest.mark.parametrize("wiring", [checks_of_activations, value_after_a_write_through_a_view])
def test_a_read_of_the_whole_batch(wiring):
    assert_gives_the_whole_batchs_step(wired(wiring), stages=2)


def branch_on_the_first_stage(m, x):
    h = m.a(x) if x.max() < 50 else x
    return m.c(m.b(m.norm(h)))


def branch_on_the_last_stage(m, x):
    return m.c(m.b(m.norm(m.a(x)))) * (1 if x.max() < 50 else 2)


def count(m, x):
    return m.c(m.b(m.norm(m.a(x)))) * (1 + (x > 50).sum().item())


@pytest.mark.parametrize(
    ("wiring", "advice"),
    [
        (branch_on_the_first_stage, "torch.cond"),
        (branch_on_the_last_stage, "torch.cond"),
        (count, "Keep it in a tensor"),
    ],
)
def test_another_value_in_the_last_piece_undoes_the_step(wiring, advice):
    first, odd, last = MLP.batches(3)
    odd[0][-1, 0] = 100
    with Twins(wired(wiring), split=["b", "c"]) as twins:
        twins.step(first)
        with pytest.raises(tugline.CaptureError, match=advice) as caught:
            twins.pipe.step(odd)
        twins.check()
        twins.step(last)
    lines, start = inspect.getsourcelines(wiring)
    assert f"{__file__}:{start + 1}:" in str(caught.value)
    assert lines[1].strip() in str(caught.value)


def test_a_buffer_that_python_read_cannot_change_unnoticed():
    model, batch = wired(numbers_from_buffers).model(), MLP.batches()[0]
    with pipeline(model, regression_loss, sgd(model.parameters()), stages=1) as pipe:
        pipe.step(batch)
        model.scale += 1
        with pytest.raises(tugline.CaptureError, match=r"m\.scale\.item"):
            pipe.step(batch)


def test_a_program_keeps_its_guards():
    model, (x, y) = wired(branch_on_the_first_stage).model(), MLP.batches()[0]
    program = tugline.capture(model, regression_loss, (x, y), None)
    program.run(program.new_scope(), feed=dict(zip(program.feeds, (x, y), strict=True)))
    with pytest.raises(tugline.CaptureError, match="was True"):
        program.run(program.new_scope(), feed=dict(zip(program.feeds, (x + 99, y), strict=True)))
