"""Under "exact", every layout gives the bits of the plain loop."""

import collections
import importlib.util
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import models
from models import MLP, RESNET, TIED, TRANSFORMER, Case
from reference import Twins, assert_trains_like_the_plain_loop, sgd

CASES = {"mlp": MLP, "resnet": RESNET, "transformer": TRANSFORMER, "tied": TIED}
WORKLOADS = Path(__file__).parents[3] / "shared" / "workloads.py"


@pytest.mark.covering(2)
@pytest.mark.parametrize(
    ("stages", "schedule"),
    [(1, "auto"), *itertools.product([2, 3], ["1f1b", "gpipe", "interleaved", "zero_bubble"])],
)
@pytest.mark.parametrize("name", CASES)
def test_models(name, stages, schedule):
    assert_trains_like_the_plain_loop(CASES[name], stages=stages, schedule=schedule)


@pytest.mark.first(2)
@pytest.mark.covering
@pytest.mark.skipif(not WORKLOADS.exists(), reason="the reference workloads are not beside us")
@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("name", ["empty", "mlp", "gpt-mini", "resnet18"])
def test_reference_workloads(name, stages, monkeypatch):
    spec = importlib.util.spec_from_file_location("workloads", WORKLOADS)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec.loader.exec_module(module)
    workload = module.WORKLOADS[name]
    assert_trains_like_the_plain_loop(
        Case(workload.build, None, lambda model, b: workload.criterion(model(b[0]), b[1])),
        [workload.batch(step) for step in range(5)],
        make_optimizer=workload.optimizer,
        micro_batches=workload.micro_batches,
        stages=stages,
    )


@pytest.mark.first(2)
@pytest.mark.parametrize(
    ("stages", "micro_batches"),
    [(8, 12), (8, 2), (4, 1), (2, 5), (2, 100)],
    ids=["eight stages", "fewer pieces than stages", "one piece", "uneven", "more than rows"],
)
def test_numbers_of_stages_and_pieces(stages, micro_batches):
    case = models.regression(lambda: models.mlp(8))
    twins = assert_trains_like_the_plain_loop(case, stages=stages, micro_batches=micro_batches)
    assert all(rank["parameters"] > 0 for rank in twins.pipe._core.estimate()["ranks"])


def test_more_stages_than_ops():
    assert_trains_like_the_plain_loop(models.regression(lambda: nn.Linear(16, 16)), stages=8)


@pytest.mark.first(2)
@pytest.mark.parametrize("split", [["1"], ["2"], ["4", "5.relu"], ["4.norm1", "6.shrink"], ["0"]])
def test_named_splits(split):
    assert_trains_like_the_plain_loop(RESNET, split=split)


def test_a_named_split_begins_its_stage():
    twins = assert_trains_like_the_plain_loop(TRANSFORMER, split=["layers", "layers.2"])
    ranks = twins.pipe._core.estimate()["ranks"]
    assert [rank["modules"][0].split()[0] for rank in ranks] == ["embed", "layers.0", "layers.2"]


def test_two_threads_for_each_stage():
    torch.set_num_threads(2)
    assert_trains_like_the_plain_loop(RESNET, stages=2)


@pytest.mark.long
def test_batches_that_change_size():
    batches = [batch for rows in (12, 7, 2, 12, 30, 7) for batch in RESNET.batches(1, rows)]
    assert_trains_like_the_plain_loop(RESNET, batches, stages=3)


def test_more_batch_sizes_than_programs_are_kept(monkeypatch):
    monkeypatch.setattr("tugline._train.programs._MAX_STEPS", 2)
    batches = [batch for rows in (4, 9, 17, 4, 9) for batch in MLP.batches(1, rows)]
    assert_trains_like_the_plain_loop(MLP, batches)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [sgd, torch.optim.AdamW])
def test_other_precisions(dtype, optimizer):
    case = Case(lambda: models.mlp().to(dtype), None, models.regression_loss)
    batches = [(x.to(dtype), y.to(dtype)) for x, y in MLP.batches()]
    assert_trains_like_the_plain_loop(case, batches, make_optimizer=optimizer, micro_batches=5)


def test_a_nest_with_plain_values_and_a_0d_tensor():
    def loss_fn(model, batch):
        assert batch["note"] is None
        x, (y,) = batch["pair"]
        return (model(x * batch["gain"]) - y).abs().pow(batch["power"]).mean()

    batches = [
        {"pair": [x, (y,)], "gain": torch.tensor(1.0 + i), "power": 1 + i % 2, "note": None}
        for i, (x, y) in enumerate(MLP.batches())
    ]
    assert_trains_like_the_plain_loop(Case(models.mlp, None, loss_fn), batches)


def test_a_named_tuple():
    pair = collections.namedtuple("pair", ["x", "y", "mask", "name"])
    case = Case(models.mlp, None, lambda m, b: (m(b.x) - b.y).square().mean() * len(b.name))
    batches = [pair(x, y, None, "web") for x, y in MLP.batches()]
    assert_trains_like_the_plain_loop(case, batches)


def test_nodes_follow_the_callers_kernel_settings():
    with Twins(RESNET) as twins:
        for batch, onednn in zip(RESNET.batches(3), [True, False, True], strict=True):
            with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
                twins.step(batch)


def test_nodes_flush_denormals_when_the_caller_does():
    case = Case(lambda: models.mlp(2), None, lambda m, b: m(b[0]).mean() * 1e-20 * 1e-20)
    with Twins(case, split=["2"]) as twins:
        torch.set_flush_denormal(True)
        try:
            twins.step(MLP.batches()[0])
        finally:
            torch.set_flush_denormal(False)
        twins.step(MLP.batches()[0])
