"""Parameters that are unused, frozen or shared are treated as the plain loop treats them."""

import pytest
import torch
from torch import nn

import models
from models import Wired, regression
from reference import (
    assert_trains_like_the_plain_loop,
)


def chain(m, x):
    return m.c(m.b(m.a(x)))


def decaying(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.5)


def assert_left_alone(twins, *names):
    fresh = twins.case.model()
    for name in names:
        parameter = twins.model.get_parameter(name)
        assert torch.equal(parameter, fresh.get_parameter(name))
        assert parameter not in twins.optimizers[0].state


@pytest.mark.parametrize("stages", [2, 3])
def test_weight_decay_leaves_an_unused_parameter_alone(stages):
    case = regression(lambda: Wired(chain, spare=nn.Linear(2, 2)))
    twins = assert_trains_like_the_plain_loop(case, make_optimizer=decaying, stages=stages)
    assert_left_alone(twins, "spare.weight", "spare.bias")


@pytest.mark.first(3)
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("frozen", ["a", "b", "c", "ab"])
def test_wholly_frozen_stages(frozen, schedule):
    def build():
        model = Wired(chain)
        for name in frozen:
            model.get_submodule(name).requires_grad_(False)
        return model

    twins = assert_trains_like_the_plain_loop(
        regression(build), make_optimizer=decaying, split=["b", "c"], schedule=schedule
    )
    assert_left_alone(twins, *(f"{name}.weight" for name in frozen))


def test_a_frozen_weight_that_the_first_and_last_stage_share():
    def build():
        model = models.Transformer(tied=True)
        model.embed.requires_grad_(False)
        return model

    case = models.Case(build, models.sentences, models.class_loss)
    twins = assert_trains_like_the_plain_loop(case, make_optimizer=decaying, stages=3)
    assert_left_alone(twins, "head.weight")
