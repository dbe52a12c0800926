"""Collectives use only connections that have proved the job's secret, and `tls` covers them."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import tugline
from models import MLP
from nodes import ending, free_port
from reference import pipeline, plain_step, sgd
from served import ask, assert_close, serve
from split_models import WIDTH, pair

pytestmark = pytest.mark.timeout(120)

PORT = 7600


def listening(pids):
    """Where these processes listen, on TCP, UDP or Unix sockets."""
    found = set()
    for pid in pids:
        process = psutil.Process(pid)
        found |= {c.laddr for c in process.net_connections() if c.status != "ESTABLISHED"}
        found |= {c.laddr for c in process.net_connections("unix") if c.laddr in unix_listeners()}
    return found


def unix_listeners():
    accepts_connections = 0x10000
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return {row[-1] for row in rows if int(row[3], 16) & accepts_connections}


def cluster_of(processes, hosts, **keywords):
    port = free_port()
    for host in hosts:
        processes.node(f"127.0.0.1:{port}", host=host)
    return tugline.Cluster(f"127.0.0.1:{port}", 60, **keywords), ("127.0.0.1", port)


def assert_trains(steps=2, **keywords):
    """Returns its open pipeline."""
    model, plain = MLP.model(), MLP.model()
    optimizer = sgd(plain.parameters())
    pipe = pipeline(model, MLP.loss_fn, sgd(model.parameters()), **keywords)
    for batch in MLP.batches(steps):
        assert_close(pipe.step(batch), plain_step(plain, MLP.loss_fn, optimizer, batch, 4))
    return pipe


@pytest.fixture(scope="module")
def split_model(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(*(pair(lambda _, wide: wide.relu()) for _ in range(2))).eval()
    folder, x = tmp_path_factory.mktemp("split") / "model", torch.randn(2, 3, WIDTH)
    tugline.export(model, {"input": x}, folder)

    def assert_serves(served):
        [output] = ask(served, input=x).values()
        assert_close(output, model(x).detach())

    return folder, assert_serves


def test_replicas_of_one_host_listen_nowhere_and_use_no_tcp_between_them():
    before = listening([os.getpid()])
    with assert_trains(stages=1, replicas=3) as pipe:
        assert listening(node.pid for node in pipe.nodes) == before
        # Each has its connection to the coordinator.
        assert [len(psutil.Process(n.pid).net_connections()) for n in pipe.nodes[1:]] == [1, 1]


def test_replicas_on_several_hosts_listen_only_at_the_jobs_address(processes):
    before = listening([os.getpid()])
    cluster, address = cluster_of(processes, ["b", "b", None])
    with assert_trains(stages=1, replicas=4, cluster=cluster) as pipe:
        assert listening(node.pid for node in pipe.nodes) - before == {address}


@pytest.mark.parametrize("host", [None, "b"])
def test_tensor_parallel_ranks_listen_only_at_the_jobs_address(processes, split_model, host):
    folder, assert_serves = split_model
    before = listening([os.getpid()])
    cluster, address = cluster_of(processes, [host])
    with serve(folder, mp=2, cluster=cluster) as served:
        assert_serves(served)
        [node] = psutil.Process().children()
        assert listening([os.getpid(), node.pid]) - before == {address}
        # The coordinator, and from another host a link and a channel.
        assert len(node.net_connections()) == (3 if host else 1)


@pytest.mark.parametrize("tls", [False, True])
def test_gradients_cross_the_network_in_the_clear_only_without_tls(network, processes, tls):
    here, there = network.hosts[:2]
    network.heard = []
    address = f"{here.ip}:{PORT}"
    there.call(lambda: processes.node(address))
    # Small whole numbers, so that the gradient has plain PyTorch's bits.
    batch = torch.randint(1000, (4, 50_000), generator=torch.Generator().manual_seed(0)).float()

    def loss_fn(model, rows):
        return model(rows).mean()

    def train():
        model = nn.Linear(batch.shape[1], 1, bias=False)
        keywords = {"stages": 1, "replicas": 2, "cluster": tugline.Cluster(address, 60, tls=tls)}
        with pipeline(model, loss_fn, sgd(model.parameters()), **keywords) as pipe:
            pipe.step(batch)

    here.call(train)
    plain = nn.Linear(batch.shape[1], 1, bias=False)
    # The second replica sends the gradient of each of its micro-batches.
    (loss_fn(plain, batch[1:2]) / 4).backward()
    heard = b"".join(network.heard)
    samples = [part[:16].numpy().tobytes() for part in plain.weight.grad[0].chunk(20)]
    # A packet may end within a sample.
    found = sum(sample in heard for sample in samples)
    assert found == 0 if tls else found >= 15


def test_a_partition_within_a_collective_names_one_of_its_sides(network, processes, split_model):
    folder, assert_serves = split_model
    address = f"{network.hosts[0].ip}:{PORT}"
    for host in network.hosts[1:]:
        host.call(lambda: processes.node(address))

    def ask_across_the_partition():
        with serve(folder, mp=3, cluster=tugline.Cluster(address, 60), timeout=2) as served:
            assert_serves(served)
            # Both still answer rank 0, and their compute threads wait for each other.
            network.cut(*network.hosts[1:])
            with pytest.raises(tugline.NodeError, match=r"rank [12] .* cannot be reached"):
                assert_serves(served)

    network.hosts[0].call(ask_across_the_partition)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("hosts", "tls", "uses_nccl"),
    [(["b"] * 3, False, True), (["b"] * 3, True, False), ([None] * 3, True, True)],
    ids=["hosts", "hosts with tls", "one host with tls"],
)
def test_with_tls_nccl_carries_nothing_between_hosts(
    simulated_gpu, processes, hosts, tls, uses_nccl
):
    cluster, _ = cluster_of(processes, hosts, tls=tls)
    assert_trains(stages=2, replicas=2, device="cuda", cluster=cluster).close()
    counts = simulated_gpu.counts()
    assert (counts.nccl_sends > 0, counts.nccl_collectives > 0) == (uses_nccl, uses_nccl)


def test_one_nodes_wish_for_tls_keeps_all_from_nccl(simulated_gpu, processes):
    cluster, (ip, port) = cluster_of(processes, ["b"])
    processes.node(f"{ip}:{port}", "--tls", "1", host="c")
    assert_trains(stages=1, replicas=3, device="cuda", cluster=cluster).close()
    assert simulated_gpu.counts().nccl_collectives == 0


@pytest.mark.first(1)
@pytest.mark.parametrize(("hosts", "uses_nccl"), [([None, "b", "b"], True), ("bcd", False)])
def test_with_tls_a_stage_uses_nccl_if_it_has_one_host(
    simulated_gpu, processes, split_model, hosts, uses_nccl
):
    folder, assert_serves = split_model
    cluster, _ = cluster_of(processes, hosts, tls=True)
    with serve(folder, pp=2, mp=2, place="GPU", cluster=cluster) as served:
        assert_serves(served)
    assert (simulated_gpu.counts().nccl_collectives > 0) == uses_nccl


# Runs jobs on simulated GPUs. The real NCCL then opens its first socket, which needs no GPU.
JOBS_THEN_NCCL = """
import ctypes, json, sys
import psutil, tugline

for address in sys.argv[3:]:
    cluster = tugline.Cluster(address, 60) if address else None
    config = tugline.DistModelConfig(model_dir=sys.argv[2], mp_degree=2, cluster=cluster)
    config.place = "GPU"
    with tugline.DistModel(config):
        pass
assert ctypes.CDLL(sys.argv[1]).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
sockets = psutil.Process().net_connections()
print(json.dumps([each.laddr.ip for each in sockets if each.status == "LISTEN"]))
"""


@pytest.mark.first(1)
@pytest.mark.parametrize("case", ["one host", "two hosts", "the user's choice"])
def test_where_the_real_nccl_listens(network, processes, simulated_gpu, split_model, case):
    library = Path(torch.__file__).parents[1] / "nvidia/nccl/lib/libnccl.so.2"
    if not library.exists():
        pytest.skip("this torch has no NCCL")
    here = network.hosts[0]
    if case == "two hosts" and not here.has_ip6:
        pytest.skip("this machine has no IPv6")
    # NCCL by itself would take the interface's IPv4 address.
    address = f"[{here.ip6}]:{PORT}" if case == "two hosts" else f"{here.ip}:{PORT}"
    jobs, chosen, expected = {
        "one host": (["", address], None, "127.0.0.1"),
        "two hosts": ([address], None, here.ip6),
        "the user's choice": ([""], "wire", here.ip),
    }[case]
    if address in jobs:
        # In one namespace, because the simulator's NCCL needs that.
        here.call(lambda: processes.node(address, host="b", NCCL_SOCKET_IFNAME=None))
    command = [sys.executable, "-c", JOBS_THEN_NCCL, library, split_model[0], *jobs]
    script = here.call(lambda: processes.start(*command, NCCL_SOCKET_IFNAME=chosen))
    status, output = ending(script, 100)
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]) == [expected]
    # NCCL cannot move, so the second job of the first case does without it.
    assert ("has bound NCCL to lo and this one needs wire" in output) == (case == "one host")
