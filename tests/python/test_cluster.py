"""Jobs whose nodes join them. Nodes with different TUGLINE_HOSTs use TCP, here over loopback."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import models
import tugline
from nodes import TUGLINE, ending, free_port
from reference import Twins, assert_trains_like_the_plain_loop, pipeline, sgd
from tugline import Cluster, ConfigError, NodeError

TIED = models.Case(lambda: models.Transformer(tied=True), models.sentences, models.class_loss)
MLP = models.regression(models.mlp)


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


def open_mlp(cluster, **keywords):
    model = MLP.model()
    return pipeline(model, MLP.loss_fn, sgd(model.parameters()), cluster=cluster, **keywords)


def await_line(capfd, text):
    """Returns all that was written until then."""
    seen, deadline = "", time.monotonic() + 60
    while text not in seen:
        assert time.monotonic() < deadline, seen
        time.sleep(0.02)
        seen += capfd.readouterr().err
    return seen


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("schedule", "tls"), [("1f1b", False), ("interleaved", False), ("zero_bubble", True)]
)
def test_three_hosts_give_the_bits_of_the_plain_loop(processes, address, schedule, tls):
    nodes = [processes.node(address, host=host) for host in ("b", "c")]
    twins = assert_trains_like_the_plain_loop(
        TIED, stages=3, schedule=schedule, cluster=Cluster(address, tls=tls)
    )
    assert [(node.host, node.pid) for node in twins.pipe.nodes[1:]] == [
        ("b", nodes[0].pid),
        ("c", nodes[1].pid),
    ]
    assert [ending(node) for node in nodes] == [(0, "")] * 2


def test_the_nodes_of_a_host_are_neighbours_and_share_memory(processes, address):
    nodes = [processes.node(address, host=host) for host in ("b", None, "b")]
    with Twins(MLP, stages=4, cluster=Cluster(address)) as twins:
        twins.step(MLP.batches(1)[0])
        here = socket.gethostname()
        assert [node.host for node in twins.pipe.nodes] == [here, here, "b", "b"]
        # The coordinator, and the two ranks of the other host.
        assert [len(psutil.Process(node.pid).net_connections("tcp")) for node in nodes] == [3] * 3


@pytest.mark.parametrize(("host", "ip"), [("localhost", "127.0.0.1"), ("[::1]", "::1")])
def test_names_and_ipv6(processes, host, ip):
    try:
        address = f"{host}:{free_port(ip)}"
    except OSError:
        pytest.skip("this machine has no IPv6")
    processes.node(address, host="b")
    assert_trains_like_the_plain_loop(MLP, cluster=Cluster(address))


def test_the_command_joins_a_waiting_job_and_runs_its_python(processes, address, monkeypatch):
    monkeypatch.delenv("TUGLINE_SECRET")
    node = processes.start(TUGLINE, "node", "--join", address, "--tls", TUGLINE_HOST="b")
    twins = assert_trains_like_the_plain_loop(
        MLP, make_optimizer=torch.optim.RMSprop, cluster=Cluster(address)
    )
    assert twins.pipe.nodes[1].pid == node.pid
    assert ending(node) == (0, "")


def test_a_node_is_dialled_where_it_advertises(processes, address):
    port = free_port("127.0.0.7")
    processes.node(address, "--advertise", f"127.0.0.7:{port}", host="b")
    with open_mlp(Cluster(address)):
        peers = [connection.raddr for connection in psutil.Process().net_connections("tcp")]
    assert ("127.0.0.7", port) in peers


def test_it_says_who_has_come_and_a_node_may_leave_before_the_start(processes, address, capfd):
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(open_mlp, Cluster(address, 60), stages=3)
        await_line(capfd, f"waiting for 2 nodes at {address}")
        first = processes.node(address, host="b")
        news = await_line(capfd, "1 is missing")
        assert f"pid {first.pid} on b has joined, with " in news
        assert f"GiB, cpu and torch {torch.__version__.partition('+')[0]}" in news or "cuda" in news
        first.kill()
        await_line(capfd, f"pid {first.pid} on b has left; 2 are missing")
        for host in "cd":
            processes.node(address, host=host)
        with opening.result() as pipe:
            assert [node.host for node in pipe.nodes[1:]] == ["c", "d"]


def test_a_job_that_waits_in_vain_says_who_came(processes, address):
    node = processes.node(address, host="b")
    expected = rf"within 4 s: 1 of 2 nodes has joined \(pid {node.pid} on b\); 1 is missing"
    with pytest.raises(NodeError, match=expected):
        open_mlp(Cluster(address, join_timeout=4), stages=3)
    status, output = ending(node)
    assert status == 1
    assert "not all nodes joined" in output


@pytest.mark.parametrize(
    ("flags", "environment", "says", "logged"),
    [
        ([], {"TUGLINE_SECRET": "guess"}, "same secret", "does not know the job's secret"),
        (["--torch", "1.9.0+cpu"], {}, "it has torch 1.9.0, and rank 0 has torch 2.", "refused"),
        ([], {}, "all of its 2 ranks are taken", "refused"),
    ],
)
def test_a_refused_node_exits_with_1(processes, address, capfd, flags, environment, says, logged):
    processes.node(address, host="b")
    with Twins(MLP, cluster=Cluster(address)) as twins:
        capfd.readouterr()
        status, output = ending(processes.node(address, *flags, **environment))
        assert status == 1
        assert says in output
        twins.step(MLP.batches(1)[0])
    [line] = capfd.readouterr().err.splitlines()
    assert logged in line


@pytest.mark.parametrize(
    ("sent", "logged"),
    [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n", "does not speak"),
        (b"\x01\x01\0\0\xff\xff\xff\xff" * 10_000, "does not speak"),
        (b"tugline\x01" + bytes(32), "protocol version 1, and this one has 5"),
        (b"", "did not answer in time"),
    ],
    ids=["http", "oversized header", "another version", "silent"],
)
def test_a_stranger_is_dropped_with_one_line(processes, address, capfd, sent, logged):
    processes.node(address, host="b")
    with Twins(MLP, cluster=Cluster(address)) as twins:
        capfd.readouterr()
        with socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as stranger:
            stranger.send(sent)
            twins.step(MLP.batches(1)[0])
            [line] = await_line(capfd, logged).splitlines()
        assert "dropped a connection from 127.0.0.1" in line
        twins.step(MLP.batches(1)[0])


def test_beyond_loopback_needs_the_secret(processes, monkeypatch):
    monkeypatch.delenv("TUGLINE_SECRET")
    with pytest.raises(ConfigError, match=r"0\.0\.0\.0 is not loopback.*set TUGLINE_SECRET"):
        open_mlp(Cluster(f"0.0.0.0:{free_port()}"))


def test_a_port_that_is_taken(processes):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigError, match="in use"),
    ):
        open_mlp(Cluster(f":{taken.getsockname()[1]}"))


@pytest.mark.parametrize("listen", ["", "7000", "host", "host:0", "host:70000", "::1:7000", 7000])
def test_a_malformed_address(listen):
    with pytest.raises(ConfigError, match="listen"):
        Cluster(listen)


@pytest.mark.parametrize(
    ("how", "cause"), [(signal.SIGKILL, "is gone"), (signal.SIGSTOP, "has been silent for 2 s")]
)
def test_a_lost_node_is_named_and_the_others_exit_with_1(processes, address, how, cause):
    other, lost = (processes.node(address, host=host) for host in "bc")
    pipe = open_mlp(Cluster(address), stages=3, timeout=2)
    pipe.step(MLP.batches(1)[0])
    lost.send_signal(how)
    with pytest.raises(NodeError, match=rf"rank 2 \(pid {lost.pid} on c\) {cause}") as raised:
        pipe.step(MLP.batches(1)[0])
    assert (raised.value.rank, raised.value.host) == (2, "c")
    with pytest.warns(UserWarning, match="nothing was written back"):
        pipe.close()
    status, output = ending(other)
    assert status == 1
    assert f"rank 2 (pid {lost.pid} on c) {cause}" in output


def test_a_failed_step_is_undone_on_every_host(processes, address):
    processes.node(address, host="b")
    good, bad = TIED.batches(2)
    with Twins(TIED, cluster=Cluster(address)) as twins:
        twins.step(good)
        with pytest.raises(tugline.OpError, match="rank 1"):
            twins.pipe.step((bad[0], bad[1] + 1000))
        twins.step(good)


def test_tracing_on_rank_0_reaches_every_host(processes, address, tmp_path):
    processes.node(address, host="b")
    with open_mlp(Cluster(address)) as pipe:
        with pipe.trace(tmp_path / "trace.json"):
            pipe.step(MLP.batches(1)[0])
        pipe.step(MLP.batches(1)[0])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("forward.1") == 4
