"""What a step on a GPU launches, holds and waits for, by the simulator's counts."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import library_models
import models
import tugline
from models import MLP, Case, class_loss, regression
from reference import assert_same_bits, pipeline, plain_step, sgd
from tugline._jobs import pipeline_job
from tugline._jobs.files.jobs import PipelineJob

pytestmark = pytest.mark.timeout(120, method="thread")

# Its activations are many times its weights.
TALL = Case(lambda: models.mlp(16), lambda rows: models.vectors(rows * 128), models.regression_loss)

# Its backward pass needs the most at its end.
WIDE_AT_FIRST = Case(
    lambda: nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16), models.mlp(8)),
    TALL.batch,
    TALL.loss_fn,
)


def train(case, steps=5, rows=16, **keywords):
    model = case.model()
    optimizer = torch.optim.AdamW(model.parameters())
    with pipeline(model, case.loss_fn, optimizer, device="cuda", seed=1, **keywords) as pipe:
        for batch in case.batches(steps, rows):
            pipe.step(batch)
    return model.state_dict()


def test_more_micro_batches_make_no_more_graphs(simulated_gpu):
    captures = []
    for pieces in (4, 16):
        before = simulated_gpu.counts()
        train(regression(lambda: models.mlp(16)), stages=2, schedule="1f1b", micro_batches=pieces)
        captures.append((simulated_gpu.counts() - before).captures)
    # A forward and a backward pass for each piece that a stage holds at once.
    assert 0 < captures[0] == captures[1] <= 2 * (2 + 1)


@pytest.mark.parametrize("recompute", [False, True])
def test_graphs_take_little_more_memory_than_launches(simulated_gpu, monkeypatch, recompute):
    peaks = []
    for graphs in "01":
        monkeypatch.setenv("TUGLINE_CUDA_GRAPHS", graphs)
        simulated_gpu.peak_bytes()
        train(TALL, stages=1, micro_batches=16, recompute=recompute)
        peaks.append(simulated_gpu.peak_bytes())
    assert simulated_gpu.counts().replays > 0
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.first(1)
@pytest.mark.parametrize("case", [TALL, WIDE_AT_FIRST], ids=["peak early", "peak late"])
def test_what_fits_without_graphs_fits_with_them(simulated_gpu, monkeypatch, case):
    monkeypatch.setenv("TUGLINE_CUDA_GRAPHS", "0")
    gc.collect()  # What other tests have left would count as room.
    simulated_gpu.peak_bytes()
    expected = train(case, stages=1)
    needed = simulated_gpu.peak_bytes()
    monkeypatch.setenv("TUGLINE_CUDA_GRAPHS", "1")
    # The peak varies by a few scalars. It runs out in a recording, or after one.
    for percent in (101, 104, 116):
        simulated_gpu.limit_bytes(needed * percent // 100)
        assert_same_bits(train(case, stages=1), expected)
    assert simulated_gpu.counts().captures > 0
    simulated_gpu.limit_bytes(needed * 3 // 4)
    with pytest.raises(tugline.OpError, match="memory"):
        train(case, stages=1)


def test_no_graph_is_recorded_before_the_optimizer_has_its_state(simulated_gpu):
    train(TALL, steps=1, stages=1, micro_batches=16)
    assert simulated_gpu.counts().captures == 0


def test_dropout_ends_no_graph_and_draws_as_without_one(simulated_gpu, monkeypatch):
    def build(p):
        return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(16, 16), nn.Dropout(p))))

    case, states = regression(lambda: build(0.2)), []
    for graphs in "01":
        monkeypatch.setenv("TUGLINE_CUDA_GRAPHS", graphs)
        states.append(train(case, stages=1))
    assert_same_bits(*states)
    assert simulated_gpu.counts().captures == 2


@pytest.mark.parametrize(
    ("gpus", "keywords", "ranks"),
    [
        (1, {"replicas": 1}, 1),
        (2, {"replicas": 1}, 2),
        (2, {"replicas": 2}, 2),
        (1, {"stages": 2}, 2),
    ],
)
def test_by_default_no_two_processes_share_a_gpu(simulated_gpu, gpus, keywords, ranks):
    simulated_gpu.set_count(gpus)
    model = MLP.model()
    optimizer = sgd(model.parameters())
    with tugline.Pipeline(model, MLP.loss_fn, optimizer, device="cuda", **keywords) as pipe:
        assert len(pipe.nodes) == ranks


def test_a_single_stage_takes_the_batch_whole(simulated_gpu):
    simulated_gpu.set_count(1)
    model, plain = models.RESNET.model(), models.RESNET.model()
    batch = models.RESNET.batches(1)[0]
    with tugline.Pipeline(model, class_loss, sgd(model.parameters()), device="cuda") as pipe:
        assert pipe.step(batch) == pytest.approx(class_loss(plain, batch).item(), rel=1e-5)


def test_replicas_reduce_beside_the_backward_pass(simulated_gpu):
    def wide():
        return nn.Sequential(nn.Linear(16, 1024), *(nn.Linear(1024, 1024) for _ in range(6)))

    case = Case(wide, models.vectors, lambda model, batch: model(batch[0]).square().mean())
    train(case, steps=2, stages=1, replicas=2)
    assert simulated_gpu.counts().kernels_beside_reductions > 0


@pytest.fixture
def masks(monkeypatch):
    """For each capture, whether its attention took a mask, and whether it was causal."""
    seen, attend = [], F.scaled_dot_product_attention

    def watch(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if type(q) is not torch.Tensor:
            seen.append((attn_mask is not None, is_causal))
        return attend(q, k, v, attn_mask, dropout_p, is_causal, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watch)
    return seen


@pytest.mark.parametrize(("name", "is_causal"), [("llama", True), ("bert", False)])
def test_a_mask_of_ones_is_left_out_until_a_batch_is_padded(simulated_gpu, masks, name, is_causal):
    case = library_models.language_model(getattr(library_models, name), num_labels=2)
    padded = case.batches(4)
    ones = [dict(b) | {"attention_mask": torch.ones_like(b["attention_mask"])} for b in padded]
    model, plain = case.model(), case.model()
    optimizer = sgd(plain.parameters())
    options = {"device": "cuda", "micro_batches": 1}
    with pipeline(model, case.loss_fn, sgd(model.parameters()), **options) as pipe:
        for batch in (ones[0], ones[1], dict(padded[2]), ones[3]):
            expected = plain_step(plain, case.loss_fn, optimizer, batch, 1)
            assert pipe.step(batch) == pytest.approx(expected, rel=1e-4)
    assert masks == [(False, is_causal)] * 3 + [(True, False)] * 3


def test_cudnns_settings_reach_every_rank():
    class Settings(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.numpy()  # Makes it a callback, which runs on its rank.
            cudnn = torch.backends.cudnn
            return x.new_tensor([[cudnn.deterministic, cudnn.enabled]]).repeat(len(x), 1)

    class Last(nn.Linear):
        def forward(self, x):
            return Settings.apply(super().forward(x))

    model = nn.Sequential(nn.Linear(16, 16), Last(16, 16))
    with (
        torch.backends.cudnn.flags(enabled=False, deterministic=True),
        pipeline(model, MLP.loss_fn, sgd(model.parameters()), split=["1"]) as pipe,
    ):
        seen = pipe.evaluate(MLP.batches(1)[0], lambda model, batch: model(batch[0]))
    assert seen[0].tolist() == [1, 0]


def test_a_large_16_bit_matmul_of_odd_size_is_padded_and_gives_the_same(simulated_gpu):
    case = Case(
        lambda: nn.Linear(1024, 2051, bias=False, dtype=torch.bfloat16),
        lambda rows: torch.randn(rows, 1024, dtype=torch.bfloat16),
        lambda model, batch: model(batch).float().square().sum(),
    )
    (batch,), runs = case.batches(1, 2048), {}
    for numerics in ("exact", "fast"):
        model, before = case.model(), simulated_gpu.counts()
        options = {"device": "cuda", "stages": 1, "micro_batches": 1, "numerics": numerics}
        with pipeline(model, case.loss_fn, sgd(model.parameters()), **options) as pipe:
            loss = pipe.step(batch)
        runs[numerics] = loss, model.weight.float(), (simulated_gpu.counts() - before).kernels
    exact, fast = runs.values()
    assert fast[0] == pytest.approx(exact[0], rel=1e-4)
    assert (fast[1] - exact[1]).norm() < 1e-2 * exact[1].norm()
    # The copies into padded memory.
    assert fast[2] > exact[2]


def test_cuts_follow_a_gpus_costs(simulated_gpu, monkeypatch):
    """On a CPU the wide layers are most of the work, and on a GPU the many small kernels are."""

    small = [nn.Linear(16, 16) for _ in range(40)]
    model = nn.Sequential(nn.Linear(16, 512), nn.Linear(512, 512), nn.Linear(512, 16), *small)
    training = pipeline_job.Training(
        model=model,
        loss_fn=MLP.loss_fn,
        optimizer=sgd(model.parameters()),
        batches=MLP.batches(1, 256),
    )
    monkeypatch.setattr(pipeline_job, "call_entry", lambda *_: training)
    layers = {}
    for device in ("cpu", "cuda"):
        keys = {"stages": 2, "micro_batches": 8, "schedule": "1f1b", "device": device}
        job = PipelineJob(kind="pipeline", entry="unused", **keys)
        (modules,) = pipeline_job.plan(job)[0]["ranks"][0]["modules"]
        layers[device] = int(modules.split()[-1]) + 1
    assert layers["cpu"] <= 3
    assert layers["cuda"] == pytest.approx(len(model) / 2, abs=4)
