"""What Python reads from a tensor is captured as it was, and every step checks that it still is."""

import pytest
import torch
from torch import nn

import tugline
from models import MLP, Wired, regression, regression_loss
from reference import Twins, assert_trains_like_the_plain_loop
from whole_batch import assert_gives_the_whole_batchs_step, count_captures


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


@pytest.mark.first(3)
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


@pytest.mark.long
def test_another_value_in_the_last_piece_undoes_the_attempt():
    first, odd, last = MLP.batches(3)
    odd[0][-1, 0] = 100
    for wiring in (branch_on_the_first_stage, branch_on_the_last_stage, count):
        with Twins(wired(wiring), split=["b", "c"], accumulates=True) as twins:
            for batch in (first, odd, last, odd):
                twins.step(batch)
            assert count_captures(twins.pipe) <= 5


def two_branches(m, x):
    h = m.a(x) * (2 if x[0, 0] > 0 else 1)
    return m.c(m.b(h) if x[0, 1] > 0 else h)


def integer(m, x):
    return m.c(m.b(m.a(x))) * (1 + (x[0, :2] > 0).sum().item())


def any_row(m, x):
    return m.c(m.b(m.a(x))) * (2 if (x[:, 0] > 1.4).any() else 1)


@pytest.mark.first(1)
@pytest.mark.parametrize(("wiring", "programs"), [(two_branches, 4), (integer, 3), (any_row, 2)])
def test_each_branch_keeps_its_program(wiring, programs):
    case = regression(lambda: Wired(wiring))
    pipe = assert_gives_the_whole_batchs_step(case, case.batches(30), stages=2)
    assert count_captures(pipe) == programs
    assert "as Python" not in str(pipe.plan)


def test_a_branch_may_skip_a_module_that_the_split_names():
    case = regression(lambda: Wired(two_branches))
    assert_gives_the_whole_batchs_step(case, case.batches(10), split=["b", "c"])


def test_a_branch_on_a_random_number_is_taken_at_its_rate():
    model = Wired(lambda m, x: m.c(m.a(x) if torch.rand([]) < 0.25 else m.b(x)))
    optimizer = torch.optim.Adam(model.parameters())
    with tugline.Pipeline(model, regression_loss, optimizer, stages=2, seed=0) as pipe:
        for batch in MLP.batches(200):
            pipe.step(batch)
    steps = [optimizer.state[layer.weight]["step"] for layer in (model.a, model.b)]
    assert (sum(steps), count_captures(pipe)) == (200, 2)
    assert 30 < steps[0] < 70


def test_a_failed_assertion_is_reported_and_leaves_all_compiled():
    first, bad, last = MLP.batches(3)
    bad[0][-1, 0] = torch.inf
    with Twins(wired(checks_of_activations), micro_batches=1) as twins:
        twins.step(first)
        with pytest.raises(tugline.CaptureError, match=r"AssertionError(?s:.*)h\.isfinite"):
            twins.pipe.step(bad)
        twins.step(last)
        assert "as Python" not in str(twins.pipe.plan)


def test_a_buffer_that_python_read_cannot_change_unnoticed():
    with Twins(wired(numbers_from_buffers), stages=1) as twins:
        for batch in MLP.batches(2):
            twins.step(batch)
            for model in twins.models:
                model.scale += 1


def test_a_program_keeps_its_guards():
    model, (x, y) = wired(branch_on_the_first_stage).model(), MLP.batches()[0]
    program = tugline.capture(model, regression_loss, (x, y), None)
    program.run(program.new_scope(), feed=dict(zip(program.feeds, (x, y), strict=True)))
    with pytest.raises(tugline.CaptureError, match="was True"):
        program.run(program.new_scope(), feed=dict(zip(program.feeds, (x + 99, y), strict=True)))
