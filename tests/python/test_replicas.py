"""Copies of a pipeline stay bitwise equal to each other, and within rounding of plain PyTorch."""

import json
import os
import signal
import sys
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import models
import tugline
from models import MLP, RESNET
from nodes import ending, free_port
from reference import assert_same_bits, pipeline, plain_step, sgd
from tugline._cli.commands import app
from tugline._cluster import ranks as ranks_module

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:Sparse invariant")]

TIED = models.Case(lambda: models.Transformer(tied=True), models.sentences, models.class_loss)


def assert_close(actual, expected):
    # The pieces' gradients are added up in other groups.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def replica_states(pipe):
    names = list(pipe._state.changing)
    for replica in range(pipe._core.estimate()["replicas"]):
        values = pipe._core.fetch(names, replica)
        yield {name: value.clone() for name, value in zip(names, values, strict=True)}


def assert_replicas_are_equal(pipe):
    first, *others = replica_states(pipe)
    assert others
    for other in others:
        assert_same_bits(other, first)


class Pair:
    """One model in replicas and another in the plain loop."""

    def __init__(self, case, make_optimizer=sgd, **keywords):
        self.case, self.model, self.plain = case, case.model(), case.model()
        self.optimizer = make_optimizer(self.model.parameters())
        self.plain_optimizer = make_optimizer(self.plain.parameters())
        keywords = {"replicas": 2, "stages": 2} | keywords
        self.pipe = pipeline(self.model, case.loss_fn, self.optimizer, **keywords)

    def step(self, batch):
        expected = plain_step(self.plain, self.case.loss_fn, self.plain_optimizer, batch, 4)
        assert_close(self.pipe.step(batch), expected)
        assert_replicas_are_equal(self.pipe)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.pipe.close()
        if kind is None:
            assert_close(dict(self.model.named_parameters()), dict(self.plain.named_parameters()))


@pytest.mark.first(2)
@pytest.mark.parametrize(
    "keywords",
    [
        {"schedule": "1f1b", "recompute": True},
        {"schedule": "zero_bubble", "numerics": "fast"},
        {"schedule": "interleaved"},
        {"stages": 1, "replicas": 3},
    ],
    ids=str,
)
def test_tied_weights_train_as_in_the_plain_loop_even_if_a_replica_has_no_piece(keywords):
    with Pair(TIED, **keywords) as pair:
        for rows in (12, 1, 3, 12):
            pair.step(TIED.batches(1, rows)[0])


def test_dropout_follows_the_piece_and_a_job_repeats_its_bits():
    case = models.regression(lambda: nn.Sequential(models.mlp(), nn.Dropout(0.5), models.mlp()))

    def train(replicas):
        model = case.model()
        keywords = {"stages": 1, "replicas": replicas, "seed": 7, "numerics": "fast"}
        with pipeline(model, case.loss_fn, sgd(model.parameters()), **keywords) as pipe:
            for batch in case.batches(3):
                pipe.step(batch)
        return model.state_dict()

    three = train(3)
    assert_close(three, train(1))
    assert_same_bits(train(3), three)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.rare, self.unused = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x, is_rare=False):
        x = self.head(self.trunk(x))
        return self.rare(x) if is_rare else x


def counted_loss(model, piece):
    x, is_rare = piece
    kept = x[:, 0] > -0.5
    losses = model(x, is_rare).square().sum(1)
    return {"loss_sum": (losses * kept).sum(), "count": kept.sum(), "level": x.mean()}


def test_counts_clipping_and_metrics_span_the_replicas_and_only_one_need_use_a_weight():
    def decaying(parameters):
        return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1)

    case = models.Case(Branches, None, counted_loss)
    with Pair(case, decaying, clip_grad_norm=0.5, split=["head"]) as pair:
        for shapes in ([(5, False), (3, False), (5, True)], [(5, False)]):
            pieces = [(torch.randn(rows, 16), is_rare) for rows, is_rare in shapes]
            loss = pair.pipe.step(micro_batches=pieces)

            pair.plain_optimizer.zero_grad()
            parts = [counted_loss(pair.plain, piece) for piece in pieces]
            expected = sum(p["loss_sum"] for p in parts) / sum(p["count"] for p in parts)
            expected.backward()
            norm = nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.5)
            pair.plain_optimizer.step()
            level = torch.cat([x for x, _ in pieces]).mean()
            assert_close(loss, expected.item())
            assert_close(pair.pipe.metrics, {"grad_norm": norm.item(), "level": level.item()})
            assert_replicas_are_equal(pair.pipe)


def test_evaluate_keeps_the_batchs_order():
    with Pair(MLP) as pair:
        for rows in (11, 1):
            batch = MLP.batches(1, rows)[0]
            assert_close(pair.pipe.evaluate(batch, lambda m, b: m(b[0])), pair.plain(batch[0]))
            assert_close(pair.pipe.evaluate(batch), MLP.loss_fn(pair.plain, batch).item())
            pair.step(batch)


def test_fast_buffers_follow_the_first_replica_and_a_failure_in_either_is_undone_in_both():
    images, labels = batch = RESNET.batches(1)[0]
    first_half = RESNET.model()
    for piece in images[:6].chunk(2):
        first_half(piece)
    with Pair(RESNET, numerics="fast") as pair:
        pair.step(batch)
        buffers = dict(first_half.named_buffers())
        assert_close({k: v for k, v in pair.pipe.state_dict().items() if k in buffers}, buffers)
        for row, rank in [(0, 1), (5, 1), (6, 3), (11, 3)]:
            before = next(replica_states(pair.pipe))
            with pytest.raises(tugline.OpError, match=f"rank {rank}: .*Target 99"):
                pair.pipe.step((images, labels.index_fill(0, torch.tensor(row), 99)))
            for state in replica_states(pair.pipe):
                assert_same_bits(state, before)
            pair.step(batch)
        pair.step((images[:1], labels[:1]))


def mean_square(model, batch):
    return model(batch[0]).square().mean()


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "make_optimizer",
    [sgd, lambda p: torch.optim.Adagrad(p, lr=0.1, eps=1e-3)],
    ids=["C++", "Python"],
)
def test_sparse_gradients(make_optimizer):
    case = models.Case(
        lambda: nn.Sequential(nn.Embedding(50, 16, sparse=True), models.mlp(2)),
        models.sentences,
        mean_square,
    )
    with Pair(case, make_optimizer, stages=1) as pair:
        for rows in (12, 1, 12):
            ids, _ = batch = case.batches(1, rows)[0]
            pair.step(batch)
            with pytest.raises(tugline.OpError, match="aten::embedding"):
                pair.pipe.step((ids.index_fill(0, torch.tensor(rows - 1), 50), batch[1]))
    assert len(pair.optimizer.state) == len(pair.plain_optimizer.state)


class Langevin(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad + 0.01 * torch.randn_like(parameter)


def test_an_optimizer_draws_the_same_noise_in_each_replica():
    with Pair(MLP, Langevin, stages=1).pipe as pipe:
        pipe.step(MLP.batches(1)[0])
        assert_replicas_are_equal(pipe)


def test_a_failed_guard_in_one_replica_is_undone():
    def checked(model, batch):
        assert batch[0].isfinite().all()
        return MLP.loss_fn(model, batch)

    x, y = batch = MLP.batches(1)[0]
    with Pair(models.Case(models.mlp, None, checked)) as pair:
        pair.step(batch)
        with pytest.raises(tugline.CaptureError):
            pair.pipe.step((x.index_fill(0, torch.tensor(11), torch.inf), y))
        pair.step(batch)


def test_ctrl_c_while_a_replica_waits_for_another_undoes_the_step():
    def interrupt_then_resume(pid):
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        os.kill(pid, signal.SIGCONT)

    batch = MLP.batches(1)[0]
    with Pair(MLP) as pair:
        pair.step(batch)
        os.kill(pair.pipe.nodes[2].pid, signal.SIGSTOP)
        thread = threading.Thread(target=interrupt_then_resume, args=(pair.pipe.nodes[2].pid,))
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            pair.pipe.step(batch)
        thread.join()
        pair.step(batch)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_node_that_is_killed_while_the_others_wait_for_it_is_named(rank):
    pipe, batch = Pair(MLP, timeout=1000).pipe, MLP.batches(1)[0]
    pipe.step(batch)
    pid = pipe.nodes[rank].pid
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.2, os.kill, (pid, signal.SIGKILL)).start()
    with pytest.raises(tugline.NodeError, match=f"rank {rank} .*pid {pid}.* SIGKILL"):
        pipe.step(batch)
    with pytest.warns(UserWarning, match="nothing was written back"):
        pipe.close()


@pytest.mark.long
def test_a_replica_may_lag_by_more_than_the_timeout():
    def slow_if_long(model, batch):
        big = batch[0].mean().expand(5000, 5000).contiguous() if len(batch[0]) > 2 else batch[0].T
        return MLP.loss_fn(model, batch) + (big @ big.T)[0, 0] * 1e-9

    with Pair(models.Case(models.mlp, None, slow_if_long), stages=1, timeout=1) as pair:
        pair.pipe.step(micro_batches=[models.vectors(2), models.vectors(3)])
        assert_replicas_are_equal(pair.pipe)
        pair.plain.load_state_dict(pair.pipe.state_dict())


def test_replicas_on_other_hosts_stay_equal(processes):
    address = f"127.0.0.1:{free_port()}"
    nodes = [processes.node(address, host=host) for host in ("b", "b", None)]
    with Pair(TIED, cluster=tugline.Cluster(address)) as pair:
        for rows in (12, 1):
            pair.step(TIED.batches(1, rows)[0])
    assert [ending(node) for node in nodes] == [(0, "")] * 3


def test_a_silent_host_is_named_and_the_wait_for_it_ends(processes):
    address = f"127.0.0.1:{free_port()}"
    node = processes.node(address, host="b")
    pipe = Pair(MLP, stages=1, cluster=tugline.Cluster(address), timeout=1).pipe
    pipe.step(MLP.batches(1)[0])
    node.send_signal(signal.SIGSTOP)
    with pytest.raises(tugline.NodeError, match=r"rank 1 .* silent for 1 s"):
        pipe.step(MLP.batches(1)[0])
    with pytest.warns(UserWarning, match="nothing was written back"):
        pipe.close()


def test_every_replica_reads_the_weights(tmp_path):
    plain, batch = MLP.model(), MLP.batches(1)[0]
    save_file(plain.state_dict(), tmp_path / "in.safetensors")
    with torch.device("meta"):
        model = MLP.model()
    keywords = {"replicas": 2, "weights": tmp_path / "in.safetensors"}
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        pipe.step(batch)
        assert_replicas_are_equal(pipe)
        pipe.save_weights(tmp_path / "out")
    plain_step(plain, MLP.loss_fn, sgd(plain.parameters()), batch, 4)
    assert_close(load_file(next((tmp_path / "out").glob("*.safetensors"))), plain.state_dict())


def test_buckets_set_out_during_the_backward_pass(tmp_path):
    case = models.Case(
        lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))),
        lambda rows: (torch.randn(rows, 1024),),
        mean_square,
    )
    with Pair(case, stages=1) as pair, pair.pipe.trace(tmp_path / "trace.json"):
        pair.step(case.batches(1, 1024)[0])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for replica in range(2):
        first, _ = (
            e for e in events if e["name"] == f"backward.0/{replica}" and e["cat"] == "task"
        )
        buckets = [e for e in events if e["name"] == "reduce-scatter" and e["pid"] == first["pid"]]
        assert sum(e["args"]["bytes"] for e in buckets) == 2 * 6 * 1025 * 1024 * 4
        assert first["ts"] < buckets[0]["ts"] < first["ts"] + first["dur"]


ENTRY = """
import torch

def build():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [torch.ones(4, 3)] * 3
    return dict(model=model, loss_fn=lambda m, x: m(x).mean(), optimizer=optimizer, batches=batches)
"""


def test_a_job_file_has_replicas_unless_it_is_a_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "replicated.py").write_text(ENTRY)

    def command(name, kind, *flags):
        job = tmp_path / "job.toml"
        job.write_text(f'kind = "{kind}"\nentry = "replicated.py:build"\nreplicas = 2\n')
        result = CliRunner().invoke(app, [name, str(job), *flags])
        return result.exit_code, " ".join(result.output.split())

    for (status, output), expected_status, text in [
        (command("run", "pipeline"), 0, "trained 3 steps"),
        (command("plan", "pipeline"), 0, "replicas: 2, on 4 ranks"),
        (
            command("plan", "pipeline", "--graph", str(tmp_path / "g.toml")),
            2,
            "cannot have replicas",
        ),
        (command("run", "graph"), 2, "a graph names its own ranks"),
    ]:
        assert (status, text in output) == (expected_status, True), output


def test_a_launchers_ranks_are_shared_among_the_replicas(processes, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setattr(ranks_module, "launched", ranks_module.Launched("torchrun", 2, address))
    with pytest.raises(tugline.ConfigError, match="2 ranks, which 3 replicas cannot share"):
        Pair(MLP, stages=None, replicas=3)
    processes.node(address)
    with Pair(MLP, stages=None) as pair:
        pair.step(MLP.batches(1)[0])


@pytest.mark.parametrize("replicas", [0, 1.5, "2", 200])
def test_a_bad_number_of_replicas(replicas):
    with pytest.raises(tugline.ConfigError, match="replicas"):
        Pair(MLP, replicas=replicas)
