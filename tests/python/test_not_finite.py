"""A step whose loss or gradients are not finite changes nothing."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
import tugline
from models import MLP, RESNET, TIED, Case, Wired, regression
from reference import Twins, assert_same_bits, names_in, pipeline, sgd


def spoiled(batch, row=-1):
    x = batch[0].clone()
    x[row].fill_(math.inf)
    return x, batch[1]


def assert_skips(case, bad, **keywords):
    model, [good] = case.model(), case.batches(1)
    optimizer = torch.optim.AdamW(model.parameters())
    with pipeline(model, case.loss_fn, optimizer, **keywords) as pipe:
        pipe.step(good)
        before = pipe.state_dict()
        with pytest.warns(UserWarning, match="step 2 was skipped, because .* not finite"):
            assert math.isnan(pipe.step(bad(good)))
        assert_same_bits(model.state_dict(), before)
        assert math.isfinite(pipe.step(good))
        assert (pipe.steps_done, pipe.skipped_steps) == (3, 1)
    assert {int(state["step"]) for state in optimizer.state.values()} == {2}


@pytest.mark.first(2)
@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 1},
        {"stages": 3, "schedule": "zero_bubble", "clip_grad_norm": 1},
        {"stages": 2, "schedule": "interleaved", "numerics": "fast"},
        {"stages": 2, "replicas": 2},
    ],
    ids=str,
)
def test_it_is_skipped_on_all_ranks_with_its_buffers(layout):
    assert_skips(RESNET, spoiled, **layout)


@pytest.mark.first(2)
@pytest.mark.covering
@pytest.mark.parametrize("layout", [{"split": ["b", "c"]}, {"replicas": 2}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_finite_loss_whose_gradient_is_not(layout, dtype):
    def wiring(m, x):
        return m.c(m.b((m.a(x) * x).abs().sqrt()))

    def batch(rows):
        return [tensor.to(dtype) for tensor in models.vectors(rows)]

    case = Case(lambda: Wired(wiring).to(dtype), batch, models.regression_loss)
    model = case.model()
    with pipeline(model, case.loss_fn, sgd(model.parameters()), **layout) as pipe:
        x, y = case.batches(1)[0]
        x[-1, 0] = 0
        with pytest.warns(UserWarning, match="the gradient of a.(weight|bias) is not finite"):
            pipe.step((x, y))
    assert_same_bits(model.state_dict(), case.model().state_dict())


def counted(model, batch):
    logits, labels = model(batch[0]).flatten(0, 1), batch[1].flatten()
    return {
        "loss_sum": F.cross_entropy(logits, labels, reduction="sum"),
        "count": (labels >= 0).sum(),
    }


@pytest.mark.covering
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("loss_fn", [models.class_loss, counted])
def test_a_batch_without_labels(loss_fn, replicas):
    case = Case(TIED.build, TIED.batch, loss_fn)
    assert_skips(case, lambda b: (b[0], torch.full_like(b[1], -100)), replicas=replicas)


@pytest.mark.parametrize("tail", [torch.sum, lambda errors: errors.mean().sqrt()])
def test_losses_with_a_tail(tail):
    case = Case(models.mlp, models.vectors, lambda m, b: tail((m(b[0]) - b[1]).square()))
    assert_skips(case, lambda b: spoiled(b[::-1])[::-1])


def test_a_step_after_it_has_the_bits_of_one_that_never_came():
    with Twins(RESNET, stages=3) as twins:
        for batch in RESNET.batches(2):
            with pytest.warns(UserWarning, match="skipped"):
                twins.pipe.step(spoiled(batch, 0))
            twins.step(batch)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@pytest.mark.filterwarnings("ignore:step .* was skipped")
@pytest.mark.parametrize("numerics", ["exact", "fast"])
def test_ten_in_a_row_name_the_module_and_leave_the_checkpoints(numerics, tmp_path):
    def wiring(m, x):
        return m.c(m.b(m.root(m.a(x).abs() + x.sum(1, keepdim=True))))

    case = regression(lambda: Wired(wiring, root=Root()))
    model, (x, y) = case.model(), MLP.batches(1)[0]
    keywords = {"numerics": numerics, "recovery": tugline.Recovery(tmp_path, every=2)}
    with pipeline(model, case.loss_fn, sgd(model.parameters()), stages=3, **keywords) as pipe:
        for sign in [-1] * 9 + [1] + [-1] * 9:
            pipe.step((sign * (1 + x.abs()), y))
        with pytest.raises(tugline.OpError, match=r"10 steps in a row.*first NaN.*module 'root'"):
            pipe.step((-1 - x.abs(), y))
        assert (pipe.steps_done, pipe.skipped_steps) == (20, 19)
    assert names_in(tmp_path) == ["step-000000010"]
    with pipeline(model, case.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        assert (pipe.steps_done, pipe.skipped_steps) == (10, 9)
