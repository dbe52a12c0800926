"""FleetExecutor as PaddlePaddle runs it: each rank has a caller of its own."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tugline
from graphs import accumulate_plainly, chain, counting, task
from models import MLP
from reference import assert_same_bits, sgd
from tugline import ConfigError, FleetExecutor, NodeError, Scope

ZERO = torch.tensor(0)


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    monkeypatch.delenv("TUGLINE_SECRET", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # Only rank 0's address is ever used.
    return [(rank, f"127.0.0.1:{port}") for rank in range(2)]


def on_both_ranks(cluster, work, **keywords):
    """Each in a thread, over real sockets."""

    def serve(rank):
        descriptor = {"cur_rank": rank, "cluster_info": cluster}
        with FleetExecutor(descriptor, threads=1, **{"join_timeout": 20} | keywords) as executor:
            return work(executor, rank)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(serve, [1, 0]))[::-1]


def own(nodes, rank):
    return [node for node in nodes if node.rank() == rank]


def start_rank_1(cluster, script):
    descriptor = {"cur_rank": 1, "cluster_info": cluster}
    source = f"import tugline\nexecutor = tugline.FleetExecutor({descriptor}, threads=1)\n"
    return subprocess.Popen([sys.executable, "-c", source + script], cwd=Path(__file__).parent)


TRAINING = """
import torch, graphs
from models import MLP
from reference import sgd
torch.set_num_threads(1)
model, pieces = MLP.model(), MLP.batches(8)
optimizer = sgd(model.parameters())
program = tugline.capture(model, MLP.loss_fn, pieces[0], optimizer)
nodes = graphs.one_f_one_b(program, graphs.stage_by_layer(4), 4)[4 * rank : 4 * rank + 4]
scope = program.new_scope()
executor.init("train", program, scope, "cpu", 4, nodes, {i: i // 4 for i in range(8)})
for batch in (pieces[:4], pieces[4:]):
    losses = executor.run("train", [dict(zip(program.feeds, piece)) for piece in batch], ["loss"])
    expected = graphs.accumulate_plainly(model, MLP.loss_fn, optimizer, batch)
    assert [loss.item() for loss, in losses] == expected
for name in (["0.weight", "2.bias"], ["4.weight", "6.bias"])[rank]:
    assert torch.equal(scope[name], model.state_dict()[name])
"""


def test_two_processes_train_1f1b(cluster, tmp_path):
    with start_rank_1(cluster, "rank = 1" + TRAINING) as other:
        try:
            with FleetExecutor(
                {"cur_rank": 0, "cluster_info": cluster}, threads=1, join_timeout=90
            ) as executor:
                exec(TRAINING, {"tugline": tugline, "executor": executor, "rank": 0})
                assert executor.nodes[1].pid == other.pid
            assert other.wait(60) == 0
        finally:
            other.kill()
    assert (tmp_path / "tugline" / "secret").stat().st_mode & 0o777 == 0o600


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("how", "message"), [(signal.SIGKILL, "is gone"), (signal.SIGSTOP, "silent")]
)
def test_a_lost_process_fails_the_other(cluster, how, message):
    script = (
        "import graphs, time\nnodes = graphs.chain(graphs.task(0), graphs.task(1, rank=1))\n"
        "executor.init('graph', None, tugline.Scope(), 'cpu', 1, nodes[1:])\ntime.sleep(60)"
    )
    descriptor = {"cur_rank": 0, "cluster_info": cluster}
    with (
        start_rank_1(cluster, script) as other,
        FleetExecutor(descriptor, timeout=2, join_timeout=90) as executor,
    ):
        try:
            executor.init("graph", None, Scope(), "cpu", 1, chain(task(0), task(1, rank=1))[:1])
            os.kill(other.pid, how)
            with pytest.raises(NodeError, match=f"rank 1 .*{message}"):
                executor.run("graph")
        finally:
            other.kill()


def test_state_that_both_ranks_use_ends_the_same_on_both(cluster):
    model, batches = MLP.model(), MLP.batches(3)
    optimizer = sgd(model.parameters())
    program = tugline.capture(model, MLP.loss_fn, batches[0], optimizer)
    parts = tugline.split_program(program, [15, 30, -8])[0]
    nodes = chain(*(task(i, part, i % 2) for i, part in enumerate(parts)))

    def work(executor, rank):
        scope = Scope()
        executor.init("train", program, scope, "cpu", 1, own(nodes, rank))
        for batch in batches:
            executor.run("train", [dict(zip(program.feeds, batch, strict=True))])
        return scope

    scopes = on_both_ranks(cluster, work)
    for batch in batches:
        accumulate_plainly(model, MLP.loss_fn, optimizer, [batch])
    for scope in scopes:
        assert_same_bits({key: scope[key] for key in model.state_dict()}, model.state_dict())


def test_replicas_keep_their_own_state_and_variables_can_be_sent_unread(cluster):
    first = task(0, lambda x: {"y": x + 1}, x=ZERO)
    first.set_vars_to_dtype({"y": "int64"})
    nodes = [*chain(first, task(1, counting("a"), 1)), task(2, counting("a"))]

    def work(executor, rank):
        root, micro_scopes = Scope(), [Scope(), Scope()]
        root["a.count"] = torch.tensor(10 * rank)
        executor.init("graph", None, root, "cpu", 2, own(nodes, rank), None, None, micro_scopes)
        executor.run("graph", [{"x": torch.tensor(x)} for x in (5, 6)] if rank == 0 else None)
        return root["a.count"], [scope["y"] for scope in micro_scopes]

    assert on_both_ranks(cluster, work) == [(2, [6, 7]), (12, [6, 7])]


def test_every_rank_learns_the_cause_and_goes_on(cluster):
    table = torch.arange(4)
    lookup = task(1, lambda x: {"y": table.index_select(0, x[None])}, 1, x=ZERO)
    nodes, lonely = chain(task(0), lookup), task(0)

    def work(executor, rank):
        def run(x, carrier="graph"):
            return executor.run(carrier, [{"x": x}] if rank == 1 else None, ["y"])

        with pytest.raises(ConfigError, match="one-sided edge"):
            executor.init("graph", None, Scope(), "cpu", 1, [lookup if rank else lonely])
        with pytest.raises(ConfigError, match="num_micro_batches is 1 on rank 0 and 2 on rank 1"):
            executor.init("graph", None, Scope(), "cpu", 1 + rank, own(nodes, rank))
        executor.init("graph", None, Scope(), "cpu", 1, own(nodes, rank))
        with pytest.raises(ConfigError, match="rank 1: 'x' is float32"):
            run(torch.tensor(1.0))
        with pytest.raises(ConfigError, match="rank 0: there is no carrier 'other'"):
            run(ZERO, "graph" if rank else "other")
        with pytest.raises(tugline.OpError, match="rank 1: aten::index_select"):
            run(torch.tensor(9))
        return run(torch.tensor(3))

    assert on_both_ranks(cluster, work) == [[[3]], [[3]]]


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_leaves_fails_the_next_call(cluster, leaver):
    nodes = chain(task(0), task(1, rank=1))

    def work(executor, rank):
        executor.init("graph", None, Scope(), "cpu", 1, own(nodes, rank))
        if rank != leaver:
            with pytest.raises(NodeError, match=f"rank {leaver} .*(has left|is gone)") as raised:
                executor.run("graph")
            assert raised.value.rank == leaver

    on_both_ranks(cluster, work)


@pytest.mark.parametrize("idler", [0, 1])
def test_nobody_waits_for_ever(cluster, idler):
    nodes, has_failed = chain(task(0), task(1, rank=1)), threading.Event()

    def work(executor, rank):
        executor.init("graph", None, Scope(), "cpu", 1, own(nodes, rank))
        if rank == idler:
            assert has_failed.wait(30)
            return
        with pytest.raises(NodeError, match=f"rank {idler} .*has not made its call within 2 s"):
            executor.run("graph")
        has_failed.set()

    on_both_ranks(cluster, work, join_timeout=2)


@pytest.mark.parametrize(("rank", "message"), [(0, "not all nodes joined"), (1, "did not listen")])
def test_a_rank_that_never_comes(cluster, rank, message):
    with (
        FleetExecutor({"cur_rank": rank, "cluster_info": cluster}, join_timeout=0.3) as executor,
        pytest.raises(NodeError, match=message),
    ):
        executor.init("graph", None, Scope(), "cpu", 1, [task(0, rank=rank)])


def test_paddlepaddles_descriptor_of_a_lone_rank():
    # cur_rank 0, and one entry of cluster_info with rank 0 and no address.
    with FleetExecutor(bytes.fromhex("0800 1204 0800 1200")) as executor:
        with pytest.raises(ConfigError, match="unknown rank 1"):
            executor.init("graph", None, Scope(), "cpu", 1, [task(0), task(1, rank=1)])
        executor.init("graph", None, Scope(), "cpu", 1, [task(0, lambda: {"y": torch.ones(())})])
        assert executor.run("graph", fetch=["y"]) == [[1]]


@pytest.mark.parametrize(
    ("descriptor", "message"),
    [
        (b"\xff", "not a serialised"),
        ({"rank": 0}, "dict of cur_rank and cluster_info"),
        ({"cur_rank": 1, "cluster_info": []}, "cur_rank is 1"),
        ({"cur_rank": 0, "cluster_info": [(0, ""), (1, "")]}, "only a lone rank 0"),
        ({"cur_rank": 0, "cluster_info": [(0, "127.0.0.1:1")] * 2}, "repeated"),
        ({"cur_rank": 0, "cluster_info": [(0, "nowhere"), (1, "127.0.0.1:1")]}, "not an address"),
    ],
)
def test_bad_descriptors(descriptor, message):
    with pytest.raises(ConfigError, match=message):
        FleetExecutor(descriptor)
