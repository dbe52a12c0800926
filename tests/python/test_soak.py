"""Nothing grows with time. `./dev soak` runs these at full length, and prints the figures."""

import os

import pytest
import torch

import tugline
from footprints import footprint
from models import MLP
from nodes import free_port
from reference import pipeline, sgd
from served import ask, serve

IS_FULL = bool(os.environ.get("TUGLINE_SOAK"))
CALLS, OPENINGS = (100_000, 100) if IS_FULL else (1000, 2)
# The allocators' noise. At full length, 11 bytes for each call would be more.
SLACK_KIB = 1024
BATCHES = [MLP.batches(1, rows)[0] for rows in (4, 6)]

pytestmark = pytest.mark.timeout(3600 if IS_FULL else 180)


def assert_no_growth(what, work, times, pids, spare_mappings=0):
    for i in range(max(times // 10, 2)):
        work(i)
    after = [footprint(pid) for pid in pids]
    # A leak grows in each round. The kernel may once make a huge page of an earlier test's heap.
    for _ in range(2):
        before = after
        for i in range(times):
            work(i)
        after = [footprint(pid) for pid in pids]
        if after[0].kibibytes <= before[0].kibibytes + SLACK_KIB:
            break
    for rank, (then, now) in enumerate(zip(before, after, strict=True)):
        changes = (f"{name} {a} -> {b}" for name, a, b in zip(now._fields, then, now, strict=True))
        print(f"\n{times:,} {what}, rank {rank}: {', '.join(changes)}", end="")
    for then, now in zip(before, after, strict=True):
        assert now.kibibytes <= then.kibibytes + SLACK_KIB
        assert now.descriptors <= then.descriptors
        assert now.threads <= then.threads
        assert now.shared_mappings <= then.shared_mappings + spare_mappings


def batch_at(call):
    """Its shape changes now and then, which installs another graph."""
    return BATCHES[call // 25 % 2]


def open_mlp(**keywords):
    model = MLP.model()
    return pipeline(model, MLP.loss_fn, sgd(model.parameters()), micro_batches=2, **keywords)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    tugline.export(MLP.model().eval(), {"input": BATCHES[0][0]}, folder)
    return folder


# A link adds a block whenever more bundles are in flight than ever before, up to its credits.
@pytest.mark.first(1)
@pytest.mark.parametrize("link", ["shared memory", "TCP"])
def test_steps(processes, link):
    cluster = tugline.Cluster(f"127.0.0.1:{free_port()}") if link == "TCP" else None
    if cluster:
        processes.node(cluster.listen, host="b")
    with open_mlp(cluster=cluster) as pipe:
        pids = [node.pid for node in pipe.nodes]
        assert_no_growth(f"steps by {link}", lambda i: pipe.step(batch_at(i)), CALLS, pids, 8)


@pytest.mark.long
def test_served_calls(exported):
    with serve(exported, pp=2) as served:
        pids = [node.pid for node in served.nodes]
        assert_no_growth("calls", lambda i: ask(served, input=batch_at(i)[0]), CALLS, pids, 8)


@pytest.mark.long
def test_pipelines():
    def open_and_close(_):
        with open_mlp() as pipe:
            pipe.step(BATCHES[0])

    assert_no_growth("pipelines", open_and_close, OPENINGS, [os.getpid()])


@pytest.mark.long
def test_served_models(exported):
    def open_and_close(_):
        with serve(exported, pp=2) as served:
            ask(served, input=torch.ones(2, 16))

    assert_no_growth("served models", open_and_close, OPENINGS, [os.getpid()])
