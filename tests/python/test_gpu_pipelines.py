"""Pipelines on GPUs against the plain loop on the CPU."""

import os
import signal

import numpy as np
import pytest
import torch
from torch import nn

import models
import tugline
from library_models import Recurrent
from models import MLP, RESNET, TIED, Case, RandomGraph, Wired, class_loss, regression, sentences
from reference import assert_same_bits, pipeline, plain_step, sgd

pytestmark = pytest.mark.timeout(120, method="thread")


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_close(actual, expected):
    # A GPU's kernels, and the fused optimisers, round otherwise.
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-4)


def train_both(case, batches=None, make_optimizer=sgd, pieces=4, **keywords):
    model, plain = case.model(), case.model()
    optimizer = make_optimizer(plain.parameters())
    keywords |= {"device": "cuda", "micro_batches": pieces}
    with pipeline(model, case.loss_fn, make_optimizer(model.parameters()), **keywords) as pipe:
        for batch in batches or case.batches(4):
            assert_close(
                pipe.step(batch), plain_step(plain, case.loss_fn, optimizer, batch, pieces)
            )
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved", "zero_bubble"])
def test_every_schedule_with_attention_and_a_tied_weight(gpu, schedule):
    train_both(TIED, stages=3, schedule=schedule, numerics="fast")


@pytest.mark.first(4)
@pytest.mark.parametrize(
    ("case", "keywords"),
    [
        (RESNET, {"stages": 2, "numerics": "fast"}),
        (RESNET, {"stages": 1, "recompute": True}),
        (Case(Recurrent, sentences, class_loss), {"stages": 2}),
        *((regression(lambda s=seed: RandomGraph(s)), {"stages": 3}) for seed in range(3)),
    ],
)
def test_buffers_recurrence_and_views_that_are_written(gpu, case, keywords):
    train_both(case, **keywords)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, lr=0.1),
        lambda p: torch.optim.AdamW(p, lr=0.01, amsgrad=True),
        lambda p: torch.optim.Adam([{"params": [q], "lr": 0.001 * i} for i, q in enumerate(p)]),
        lambda p: torch.optim.Adagrad(p, lr=0.05),
    ],
    ids=["sgd", "adamw", "groups", "python"],
)
def test_optimizers(gpu, make):
    train_both(MLP, make_optimizer=make, stages=1)


def test_python_code_runs_on_the_host(gpu):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(np.power(x.detach().numpy(), 3))

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient * ctx.saved_tensors[0] ** 2

    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.detach().numpy()[:] /= 2
            ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 2

    def wiring(model, x):
        return model.c(Halve.apply(model.b(Cube.apply(model.a(x)))))

    train_both(regression(lambda: Wired(wiring)), stages=1)


def test_sizes_that_change_stay_on_the_host(simulated_gpu):
    def words(length):
        return torch.randint(50, (4, length)), torch.randint(50, (4, length))

    batches = [words(length) for length in (5, 6, 7, 9, 3, 12, 4)]
    train_both(TIED, batches, pieces=2, stages=2)


@pytest.mark.first(1)
@pytest.mark.parametrize("gpus", [1, 4], ids=["shared", "one each"])
def test_replicas_that_clip_reduce_by_nccl_only_with_a_gpu_each(simulated_gpu, gpus):
    simulated_gpu.set_count(gpus)
    states = []
    for device in ("cpu", "cuda"):
        model = RESNET.model()
        options = {"stages": 2, "replicas": 2, "clip_grad_norm": 0.5, "device": device}
        with pipeline(model, class_loss, sgd(model.parameters()), **options) as pipe:
            for batch in RESNET.batches(3):
                pipe.step(batch)
        states.append(model.state_dict())
    assert_close(*states)
    counts = simulated_gpu.counts()
    assert (counts.nccl_sends > 0, counts.nccl_collectives > 0) == (gpus == 4, gpus == 4)


@pytest.mark.parametrize("shard_weights", [False, True])
@pytest.mark.parametrize("numerics", ["fast", "exact"])
def test_replicas_divide_their_state(gpu, numerics, shard_weights):
    def wide():
        return nn.Sequential(nn.Linear(16, 131), nn.Tanh(), nn.Linear(131, 131), nn.Linear(131, 16))

    keywords = {"stages": 1, "replicas": 2, "numerics": numerics, "shard_weights": shard_weights}
    train_both(regression(wide), **keywords)


def test_replicas_load_their_own_rows_and_their_own_part_of_a_checkpoint(gpu, tmp_path):
    case = regression(
        lambda: nn.Sequential(nn.Linear(16, 400), nn.Linear(400, 400), nn.Linear(400, 16))
    )
    model, plain = case.model(), case.model()
    optimizer = sgd(plain.parameters())
    dataset = torch.utils.data.TensorDataset(*case.batches(1, 32)[0])
    keywords = {"stages": 1, "replicas": 2, "shard_weights": True, "numerics": "fast"}
    with pipeline(model, case.loss_fn, sgd(model.parameters()), device="cuda", **keywords) as pipe:
        for batch in tugline.DataLoader(dataset, 8, shuffle=True):
            pipe.save(tmp_path)
            pipe.step(batch)
            pipe.load(tmp_path)
            expected = plain_step(plain, case.loss_fn, optimizer, batch.load(), 1)
            assert_close(pipe.step(batch), expected)
    assert len(list(tmp_path.glob("shards-*"))) == 2
    assert_close(model.state_dict(), plain.state_dict())


def test_dropout_draws_the_same_under_every_layout(gpu):
    case = Case(lambda: models.Transformer(dropout=0.3), sentences, class_loss)
    losses = []
    for stages in (1, 2):
        model = case.model()
        options = {"stages": stages, "seed": 3, "device": "cuda"}
        with pipeline(model, class_loss, torch.optim.SGD(model.parameters(), 0), **options) as pipe:
            losses.append([pipe.step(case.batches(1)[0]) for _ in range(4)])
    assert_close(*losses)
    assert len(set(losses[0])) == 4


@pytest.mark.parametrize("gpus", [1, 2], ids=["pinned memory", "nccl"])
def test_a_steady_step_is_replayed_and_waits_only_for_its_checks_and_losses(
    simulated_gpu, gpus, monkeypatch
):
    simulated_gpu.set_count(gpus)
    case, states, steps = regression(lambda: models.mlp(16)), [], {}
    for graphs in "01":
        monkeypatch.setenv("TUGLINE_CUDA_GRAPHS", graphs)
        model = case.model()
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"stages": 2, "schedule": "1f1b", "device": "cuda"}
        with pipeline(model, case.loss_fn, optimizer, **options) as pipe:
            for batch in case.batches(5):
                before = simulated_gpu.counts()
                pipe.step(batch)
            steps[graphs] = simulated_gpu.counts() - before
        states.append(model.state_dict())
    assert_same_bits(*states)
    assert (steps["0"].replays, steps["1"].captures) == (0, 0)
    # A forward and a backward pass for each of 4 pieces on each of 2 stages.
    assert steps["1"].replays == 16
    assert steps["1"].kernels < steps["0"].kernels / 3
    assert steps["1"].host_syncs <= 6


@pytest.mark.first(2)
@pytest.mark.parametrize(
    ("gpus", "keywords"),
    [
        (4, {"stages": 3, "schedule": "1f1b"}),
        (4, {"stages": 2, "schedule": "interleaved", "replicas": 2}),
        (1, {"stages": 3, "schedule": "zero_bubble"}),
        (1, {"stages": 2, "replicas": 2, "shard_weights": True}),
    ],
)
def test_a_failed_step_is_undone_and_leaves_the_transfers_in_step(
    simulated_gpu, gpus, keywords, monkeypatch
):
    simulated_gpu.set_count(gpus)
    # The simulator's kernels throw at once, as a GPU's do only for memory and sizes.
    monkeypatch.setenv("TUGLINE_CUDA_GRAPHS", "0")
    model, plain = TIED.model(), TIED.model()
    optimizer = sgd(plain.parameters())
    with pipeline(model, class_loss, sgd(model.parameters()), device="cuda", **keywords) as pipe:
        for batch, (which, row) in zip(
            TIED.batches(4), [(0, 0), (0, 11), (1, 0), (1, 7)], strict=True
        ):
            wrong = [tensor.clone() for tensor in batch]
            wrong[which][row, 0] = 99
            with pytest.raises(tugline.OpError, match=["aten::embedding", "nll_loss"][which]):
                pipe.step(tuple(wrong))
            assert_close(pipe.step(batch), plain_step(plain, class_loss, optimizer, batch, 4))
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("ignore:nothing was written back")
def test_a_lost_node_is_named_and_nothing_hangs(gpu):
    model = MLP.model()
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), stages=3, device="cuda") as pipe:
        pipe.step(MLP.batches()[0])
        os.kill(pipe.nodes[1].pid, signal.SIGKILL)
        with pytest.raises(tugline.NodeError, match="rank 1"):
            pipe.step(MLP.batches()[0])


def test_a_checkpoint_from_gpus_goes_on_on_the_cpu(gpu, tmp_path):
    first, second = MLP.model(), MLP.model()
    batches = MLP.batches(4)
    with pipeline(
        first, MLP.loss_fn, torch.optim.Adam(first.parameters()), device="cuda", stages=2
    ) as pipe:
        pipe.step(batches[0])
        pipe.save(tmp_path)
        expected = [pipe.step(batch) for batch in batches[1:]], pipe.evaluate(batches[0])
    with pipeline(second, MLP.loss_fn, torch.optim.Adam(second.parameters()), stages=1) as pipe:
        pipe.load(tmp_path)
        assert_close(([pipe.step(b) for b in batches[1:]], pipe.evaluate(batches[0])), expected)


@pytest.mark.parametrize(
    ("device", "message"),
    [("cuda:9", "GPU 9 cannot be used"), ("mps", 'device must be "cpu", "cuda"'), (0, "not 0")],
)
def test_a_device_that_cannot_be_had(device, message):
    model = nn.Linear(16, 16)
    with pytest.raises(tugline.ConfigError, match=message):
        pipeline(model, MLP.loss_fn, sgd(model.parameters()), device=device)


def rows_by_sign(m, x):
    h = m.a(x)
    out = h.clone()
    for (row,) in (h[:, 0] > 0).nonzero():
        out[row] = m.b(h[row]) * np.tanh(h[row, 1].item())
    return m.c(out)


def test_a_function_that_runs_as_python(gpu):
    train_both(regression(lambda: Wired(rows_by_sign)), stages=1)
