"""The predicted peak is the measured one, and a budget is kept with little recomputation."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import tugline
import tugline_hooks
from models import RandomGraph, regression
from reference import assert_same_bits, pipeline, sgd
from resident import peak_mebibytes

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.AdamW(parameters, 1e-4),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 1e-4),
    "momentum": sgd,
}


def mean_square(model, x):
    return model(x).square().mean()


def page_faults(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])


def wide_layers():
    """Its memory is mostly state."""
    layers = (each for _ in range(16) for each in (nn.Linear(1280, 1280), nn.ReLU()))
    return nn.Sequential(*layers), torch.randn(8, 1280)


def many_rows():
    """Its memory is mostly activations, of several sizes."""
    blocks = [(nn.Linear(8, 96 + 16 * (i % 3)), nn.Tanh()) for i in range(16)]
    layers = (each for up, tanh in blocks for each in (up, tanh, nn.Linear(up.out_features, 8)))
    return nn.Sequential(*layers), torch.randn(1 << 16, 8)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("make", "optimizer", "keywords"),
    [
        (wide_layers, "adam", {"stages": 2}),
        (many_rows, "sgd", {"stages": 2, "schedule": "1f1b"}),
        (wide_layers, "adam", {"stages": 1, "replicas": 2, "shard_weights": True}),
        (wide_layers, "momentum", {"stages": 1, "replicas": 2, "shard_weights": False}),
        (wide_layers, "adam", {"stages": 1, "replicas": 2, "numerics": "exact"}),
        (wide_layers, "adam", {"stages": 2, "precision": "bfloat16"}),
        (many_rows, "sgd", {"stages": 1, "replicas": 2, "shard_weights": False}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_node_peaks_where_predicted_and_then_touches_no_new_page(make, optimizer, keywords):
    model, batch = make()
    keywords = {"micro_batches": 2, "threads": 1} | keywords
    with tugline.Pipeline(
        model, mean_square, OPTIMIZERS[optimizer](model.parameters()), **keywords
    ) as pipe:
        pid = pipe.nodes[1].pid
        idle = peak_mebibytes(pid)
        for _ in range(3):
            faults = page_faults(pid)
            pipe.step(batch)
        assert pipe.plan.memory_mb[1] == pytest.approx(peak_mebibytes(pid) - idle, rel=0.1)
        # A step that allocated its tensors anew would fault on tens of thousands of pages.
        assert page_faults(pid) - faults < 1000


@pytest.mark.parametrize(
    ("kind", "keywords", "moments"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, 1),
        (torch.optim.Adam, {"amsgrad": True}, 3),
        (torch.optim.RMSprop, {"centered": True}, 2),
        (torch.optim.Adafactor, {}, 0),
    ],
)
def test_the_prediction_counts_the_state_that_the_optimiser_keeps(kind, keywords, moments):
    model = nn.Linear(256, 256, bias=False)
    optimizer = kind(model.parameters(), lr=0.01, **keywords)
    with tugline.Pipeline(model, mean_square, optimizer, stages=1, micro_batches=1) as pipe:
        pipe.step(torch.randn(2, 256))
        [rank] = pipe._core.estimate()["ranks"]
    assert rank["optimizer_bytes"] == pytest.approx(moments * model.weight.nbytes, abs=8)


def encoder():
    torch.manual_seed(0)
    layers = (
        nn.TransformerEncoderLayer(32, 2, 128, 0.1, "gelu", batch_first=True) for _ in range(4)
    )
    return nn.Sequential(*layers), torch.randn(64, 32, 32)


def trained(**keywords):
    """Returns the weights, the predicted peaks, and how often rank 0 ran each op."""
    model, batch = encoder()
    keywords = {"stages": 1, "micro_batches": 2, "numerics": "exact", "seed": 1} | keywords
    with tugline.Pipeline(model, mean_square, sgd(model.parameters()), **keywords) as pipe:
        pipe.step(batch)
        ran = Counter(name for name, _ in tugline_hooks.time_ops(lambda: pipe.step(batch)))
        peaks = pipe.plan.memory_mb
    return model.state_dict(), peaks, ran


@pytest.mark.long
def test_a_budget_recomputes_cheap_ops_first_and_keeps_every_bit():
    weights, [most], plain = trained(recompute=False)
    _, [least], everything = trained(recompute=True)
    counts = []
    for share in (0.9, 0.4):
        budget = least + share * (most - least)
        same, [peak], ran = trained(memory_mb=budget)
        assert_same_bits(same, weights)
        assert budget - 0.25 * (most - least) < peak <= budget
        counts.append(ran)
    assert plain.total() < counts[0].total() < counts[1].total() < everything.total()
    assert plain["aten::addmm"] == counts[0]["aten::addmm"] < everything["aten::addmm"]


@pytest.mark.first(1)
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved", "zero_bubble"])
def test_each_rank_of_a_pipeline_keeps_a_budget(schedule):
    keywords = {"stages": 2, "micro_batches": 4, "schedule": schedule}
    weights, plain, _ = trained(recompute=False, **keywords)
    budget = 0.92 * max(plain)
    same, peaks, _ = trained(memory_mb=budget, **keywords)
    assert max(peaks) <= budget
    assert_same_bits(same, weights)


@pytest.mark.first(2)
@pytest.mark.parametrize("seed", range(16))
def test_graphs_with_views_and_writes_keep_their_bits_within_a_budget(seed):
    case = regression(lambda: RandomGraph(seed))
    [small] = case.batches(1)
    batch = tree_map(lambda rows: torch.cat([rows] * 64), small)

    def step(**keywords):
        model = case.model()
        with pipeline(model, case.loss_fn, sgd(model.parameters()), stages=1, **keywords) as pipe:
            pipe.step(batch)
            return model.state_dict(), pipe.plan.memory_mb[0]

    weights, most = step(recompute=False)
    least = min(most, step(recompute=True)[1])
    assert_same_bits(step(memory_mb=(least + most) / 2)[0], weights)


def test_the_cuts_move_if_the_fastest_do_not_fit():
    def peaks(**keywords):
        model = nn.Sequential(nn.Embedding(1024, 256), *(nn.Linear(256, 256) for _ in range(8)))
        keywords |= {"stages": 2, "micro_batches": 8, "schedule": "1f1b"}
        with tugline.Pipeline(model, mean_square, sgd(model.parameters()), **keywords) as pipe:
            pipe.step(torch.randint(1024, (512,)))
            return pipe.plan.memory_mb

    first, second = peaks()
    assert max(peaks(memory_mb=0.9 * first)) <= 0.9 * first
    assert second < 0.7 * first


def test_the_prediction_for_a_simulated_gpu_which_never_holds_all_logits(simulated_gpu):
    rows, classes = 8192, 1024
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, classes))
    batch = torch.randn(rows, 8), torch.randint(classes, (rows,))
    with tugline.Pipeline(
        model,
        lambda m, b: nn.functional.cross_entropy(m(b[0]), b[1]),
        sgd(model.parameters()),
        stages=1,
        micro_batches=1,
        device="cuda",
    ) as pipe:
        simulated_gpu.peak_bytes()
        pipe.step(batch)
        peak = simulated_gpu.peak_bytes()
        assert peak < rows * classes * 4
        assert pipe.plan.memory_mb == [pytest.approx(peak / 2**20, rel=0.1)]
