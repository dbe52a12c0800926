"""What cannot be captured is refused with the user's line, and the model is left as it was."""

import inspect
import random
import re
import threading

import numpy as np
import pytest
import torch
from torch import nn

import tugline
from models import MLP, Wired, regression, regression_loss
from reference import Twins, assert_same_bits, assert_trains_like_the_plain_loop, pipeline, sgd


def item(m, x):
    return m.a(x) * x.mean().item()


def through_numpy(m, x):
    return m.a(torch.from_numpy(np.sin(x.numpy())))


def boolean_mask_in_a_branch(m, x):
    return m.a(x) + torch.cond(x.sum() > 0, lambda x: x[x > 0].sum(), torch.sum, (x,))


def wrong_shape(m, x):
    return m.a(x[:, :5])


def own_generator(m, x):
    return m.a(x) + torch.rand(16, generator=m.generator)


def carried_state(m, x):
    m.last = m.a(x).detach() + (0 if m.last is None else m.last)
    return m.b(m.last)


def refusal(wiring, call):
    model = Wired(wiring, generator=torch.Generator(), last=None)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(tugline.CaptureError) as caught:
        call(model, MLP.batches()[0])
    assert_same_bits(model.state_dict(), before)
    assert model.last is None
    assert all(parameter.grad is None for parameter in model.parameters())
    return str(caught.value)


def as_a_program(model, batch):
    tugline.capture(model, regression_loss, batch, None)


def first_step(model, batch):
    with pipeline(model, regression_loss, sgd(model.parameters()), stages=1) as pipe:
        pipe.step(batch)


@pytest.mark.parametrize(
    ("wiring", "reason"),
    [
        (item, "value in Python"),
        (through_numpy, "value in Python"),
        (boolean_mask_in_a_branch, "depends on the data"),
        (wrong_shape, "RuntimeError"),
        (own_generator, "Generator"),
        (carried_state, "from one call to the next in last"),
    ],
)
def test_a_program_holds_no_python(wiring, reason):
    lines, start = inspect.getsourcelines(wiring)
    message = refusal(wiring, as_a_program)
    assert f"{__file__}:{start + 1}:" in message
    assert lines[1].strip() in message
    assert reason in message


def test_a_program_draws_none_of_pythons_random_numbers(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert "random numbers" in refusal(lambda m, x: m.a(x) * random.random(), as_a_program)


def test_a_bug_in_the_model_is_reported_as_plain_pytorch_would():
    message = refusal(wrong_shape, first_step)
    assert "mat1 and mat2 shapes cannot be multiplied" in message
    assert inspect.getsourcelines(wrong_shape)[0][1].strip() in message


@pytest.mark.parametrize(
    ("loss_fn", "reason"),
    [
        (lambda m, b: (regression_loss(m, b), 1), "not a tuple"),
        (lambda m, b: m(b[0]), "one real number"),
        (lambda m, b: regression_loss(m, b).detach(), "depends on no parameter"),
    ],
)
def test_what_is_not_a_loss(loss_fn, reason):
    model = MLP.model()
    place = re.escape(f"{__file__}:{loss_fn.__code__.co_firstlineno}")
    with (
        pipeline(model, loss_fn, sgd(model.parameters()), stages=1) as pipe,
        pytest.raises(tugline.CaptureError, match=f"{place}.*{reason}"),
    ):
        pipe.step(MLP.batches()[0])


@pytest.mark.parametrize("criterion", [nn.functional.mse_loss, nn.CrossEntropyLoss()])
def test_a_criterion_as_loss_fn_is_told_what_loss_fn_takes(criterion):
    model = MLP.model()
    with (
        pipeline(model, criterion, sgd(model.parameters()), stages=1) as pipe,
        pytest.raises(tugline.CaptureError, match="called with the model and the batch"),
    ):
        pipe.step(MLP.batches()[0])


def test_a_batch_that_cannot_be_captured_does_not_end_the_training():
    good, other = MLP.batches(2)
    with Twins(MLP) as twins:
        twins.step(good)
        with pytest.raises(tugline.CaptureError):
            twins.pipe.step((good[0][:, :3], good[1]))
        twins.step(other)


def test_a_cache_that_forward_fills_leaves_the_model_usable():
    def wiring(m, x):
        if m.table is None:
            m.table = torch.arange(16.0).sin()
        return m.b(m.a(x) + m.table)

    twins = assert_trains_like_the_plain_loop(regression(lambda: Wired(wiring, table=None)))
    assert torch.equal(twins.model(torch.ones(16)), twins.plain_model(torch.ones(16)))


def test_two_parameters_on_one_memory_are_refused():
    model = MLP.model()
    model[2].weight = nn.Parameter(model[0].weight.data)
    with (
        pipeline(model, MLP.loss_fn, sgd(model.parameters()), stages=1) as pipe,
        pytest.raises(tugline.ConfigError, match=r"0\.weight and 2\.weight .* same memory"),
    ):
        pipe.step(MLP.batches()[0])
