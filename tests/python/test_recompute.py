"""`recompute=True` keeps every bit, and less memory."""

import random

import pytest
import torch
from torch import nn

import models
import test_cuts
from models import RESNET, TIED, Case, RandomGraph, regression
from reference import assert_same_bits, assert_trains_like_the_plain_loop, pipeline, sgd
from resident import peak_mebibytes

SCHEDULES = ["1f1b", "gpipe", "interleaved", "zero_bubble"]


@pytest.mark.covering
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("case", [RESNET, TIED], ids=["batch norm", "tied"])
def test_models(case, schedule):
    assert_trains_like_the_plain_loop(case, case.batches(2), recompute=True, schedule=schedule)


@pytest.mark.first(8)
@pytest.mark.parametrize("wiring", test_cuts.WIRINGS)
def test_odd_wirings(wiring):
    case = test_cuts.wired(wiring)
    keywords = {"accumulates": wiring in test_cuts.MIXING_ROWS, "schedule": "gpipe"}
    assert_trains_like_the_plain_loop(case, case.batches(2), recompute=True, **keywords)


@pytest.mark.first(6)
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    chance, case = random.Random(seed), regression(lambda: RandomGraph(seed))
    layout = {"stages": chance.randint(1, 2), "schedule": chance.choice(SCHEDULES)}
    assert_trains_like_the_plain_loop(case, case.batches(2), recompute=True, **layout)


def trained(case, **keywords):
    model = case.model()
    with pipeline(model, case.loss_fn, sgd(model.parameters()), seed=3, **keywords) as pipe:
        for batch in case.batches(2):
            pipe.step(batch)
    return model.state_dict()


def test_dropout_is_repeated_with_the_same_masks():
    case = Case(lambda: models.Transformer(dropout=0.3), models.sentences, models.class_loss)
    assert_same_bits(trained(case, recompute=True), trained(case, stages=1))


@pytest.mark.long
def test_the_second_of_two_stages_needs_under_half_the_memory():
    def growth(**keywords):
        layers = (nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(12))
        model = nn.Sequential(*layers)
        with pipeline(
            model,
            lambda m, x: m(x).mean(),
            sgd(model.parameters()),
            micro_batches=2,
            schedule="1f1b",
            **keywords,
        ) as pipe:
            peaks = []
            for rows in (2, 128):
                pipe.step(torch.randn(rows, 64, 64))
                peaks.append(peak_mebibytes(pipe.nodes[1].pid))
            return peaks[1] - peaks[0]

    assert growth(recompute=True) < growth() / 2
