"""The four schedules and "auto". test_exact.py holds each to the plain loop's bits."""

import json

import pytest
import torch
from torch import nn

import models
from models import MLP, RESNET, TIED, Case
from reference import assert_same_bits, assert_trains_like_the_plain_loop, pipeline, sgd

SCHEDULES = ["1f1b", "gpipe", "interleaved", "zero_bubble"]


def open_pipeline(case, **keywords):
    model = case.model()
    return pipeline(model, case.loss_fn, sgd(model.parameters()), **keywords)


@pytest.mark.long
def test_with_dropout_and_tied_weights_all_give_the_same_bits():
    case = Case(lambda: models.Transformer(tied=True, dropout=0.2), TIED.batch, TIED.loss_fn)
    results = []
    for schedule in [*SCHEDULES, "auto"]:
        with open_pipeline(case, stages=3, micro_batches=5, schedule=schedule, seed=3) as pipe:
            losses = [pipe.step(batch) for batch in case.batches(3)]
            results.append((losses, pipe.state_dict()))
    for losses, state in results[1:]:
        assert losses == results[0][0]
        assert_same_bits(state, results[0][1])


@pytest.mark.parametrize("split", [["2", "4", "5.relu"], ["1", "4", "4.conv2", "5", "6.norm1"]])
def test_interleaved_takes_a_named_split_of_several_rounds(split):
    assert_trains_like_the_plain_loop(RESNET, stages=2, split=split, schedule="interleaved")


@pytest.mark.parametrize(
    ("schedule", "most_held"), [("1f1b", 2), ("zero_bubble", 2), ("interleaved", 4)]
)
def test_a_real_step_keeps_to_the_schedules_window(schedule, most_held, tmp_path):
    with (
        open_pipeline(MLP, schedule=schedule, micro_batches=12) as pipe,
        pipe.trace(tmp_path / "t"),
    ):
        pipe.step(MLP.batches()[0])
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    names = [e["name"] for e in events if e.get("cat") == "task"]
    changes = torch.tensor([(name == "forward.0") - (name == "backward.0") for name in names])
    assert 1 <= changes.cumsum(0).max() <= most_held
    assert names.count("weights.1") == (12 if schedule == "zero_bubble" else 0)
    assert names.count("forward.3") == (12 if schedule == "interleaved" else 0)


def linear_layers(width):
    return Case(
        lambda: nn.Sequential(*(nn.Linear(width, width) for _ in range(8))),
        lambda rows: (torch.randn(rows, width),) * 2,
        models.regression_loss,
    )


def weightless_layers():
    """With so few weights there is nothing to defer."""
    layers = [nn.Linear(1, 1), nn.Flatten(), *(nn.Tanh() for _ in range(200))]
    return nn.Sequential(*layers)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("case", "rows", "micro_batches", "chosen"),
    [
        (linear_layers(2), 64, 64, "ONE_F_ONE_B"),
        (linear_layers(256), 512, 4, "ZERO_BUBBLE"),
        (
            Case(weightless_layers, lambda n: torch.randn(n, 64, 1), lambda m, x: m(x).std()),
            64,
            4,
            "INTERLEAVED",
        ),
    ],
    ids=["tiny", "products", "no weights"],
)
def test_auto_takes_the_fastest_by_the_cost_model(case, rows, micro_batches, chosen):
    forecasts = {}
    for schedule in [*SCHEDULES, "auto"]:
        with open_pipeline(case, schedule=schedule, micro_batches=micro_batches) as pipe:
            pipe.step(case.batches(1, rows)[0])
            forecasts[schedule] = pipe._core.estimate()
    assert forecasts["auto"]["schedule"] == chosen
    assert forecasts["auto"] in [forecasts[schedule] for schedule in SCHEDULES]
    # A simpler schedule wins if it is within 2%, which can happen twice.
    assert forecasts["auto"]["seconds"] <= 1.05 * min(f["seconds"] for f in forecasts.values())
