"""Jobs across network namespaces that the tests make."""

import pytest

import models
from nodes import SECRET, TUGLINE, ending
from reference import Twins, assert_trains_like_the_plain_loop
from tugline import Cluster, NodeError

TIED = models.Case(lambda: models.Transformer(tied=True), models.sentences, models.class_loss)
PORT = 7600


def cluster_on(network, processes, ip=None, **keywords):
    """Its first host is rank 0's, and each other has a node."""
    address = f"{ip or network.hosts[0].ip}:{PORT}"
    nodes = [host.call(lambda: processes.node(address)) for host in network.hosts[1:]]
    return Cluster(address, 60, **keywords), nodes


@pytest.mark.first(1)
@pytest.mark.parametrize(("delay", "ip6"), [(0, False), (0, True), (0.02, False)])
def test_three_hosts_give_the_bits_of_one(network, processes, delay, ip6):
    first = network.hosts[0]
    if ip6 and not first.has_ip6:
        pytest.skip("this machine has no IPv6")
    network.delay = delay
    cluster, nodes = cluster_on(network, processes, f"[{first.ip6}]" if ip6 else None)
    twins = first.call(lambda: assert_trains_like_the_plain_loop(TIED, stages=3, cluster=cluster))
    # They all have this machine's name, so they are known by their addresses.
    expected = [host.ip6 if ip6 else host.ip for host in network.hosts[1:]]
    assert [node.host for node in twins.pipe.nodes[1:]] == expected
    assert [ending(node) for node in nodes] == [(0, "")] * 2


def test_a_node_that_joins_over_loopback_works_with_other_hosts(network, processes):
    first = network.hosts[0]
    cluster_on(network, processes)
    near = first.call(lambda: processes.node(f"localhost:{PORT}"))
    cluster = Cluster(f"0.0.0.0:{PORT}", 60)
    twins = first.call(lambda: assert_trains_like_the_plain_loop(TIED, stages=4, cluster=cluster))
    assert twins.pipe.nodes[1].pid == near.pid


@pytest.mark.parametrize("tls", [False, True])
def test_what_a_listener_on_the_network_hears(network, processes, tls):
    network.heard = []
    cluster, _ = cluster_on(network, processes, tls=tls)
    network.hosts[0].call(
        lambda: assert_trains_like_the_plain_loop(TIED, stages=3, cluster=cluster)
    )
    heard = b"".join(network.heard)
    weights = TIED.model().head.weight[0].detach().numpy().tobytes()
    assert SECRET.encode() not in heard
    # The one goes by the data plane, and the other by the control plane.
    assert (weights in heard, b"aten::embedding" in heard or b"aten::mm" in heard) == (not tls,) * 2


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("cuts", "blamed", "tls"),
    [([(0, 2), (1, 2)], {2}, False), ([(1, 2)], {1, 2}, False), ([(1, 2)], {1, 2}, True)],
    ids=["a host", "one link", "one link with tls"],
)
def test_a_partition_names_the_host(network, processes, cuts, blamed, tls):
    cluster, nodes = cluster_on(network, processes, tls=tls)
    [batch] = TIED.batches(1)

    def train():
        twins = Twins(TIED, stages=3, cluster=cluster, timeout=2)
        twins.step(batch)
        for one, other in cuts:
            network.cut(network.hosts[one], network.hosts[other])
        with pytest.raises(NodeError) as raised:
            twins.pipe.step(batch)
        with pytest.warns(UserWarning, match="nothing was written back"):
            twins.pipe.close()
        return raised.value

    error = network.hosts[0].call(train)
    assert error.rank in blamed
    assert error.host == network.hosts[error.rank].ip
    assert error.host in str(error)
    assert [ending(node)[0] for node in nodes] == [1, 1]


def test_nodes_that_cannot_reach_each_other_fail_the_start(network, processes):
    network.cut(*network.hosts[1:])
    cluster, nodes = cluster_on(network, processes)
    expected = rf"rank 1 .* cannot be reached from rank 2 at {network.hosts[1].ip}:\d+"
    with pytest.raises(NodeError, match=expected):
        network.hosts[0].call(lambda: Twins(TIED, stages=3, cluster=cluster))
    assert [ending(node)[0] for node in nodes] == [1, 1]


def test_a_node_needs_the_secret_to_join_another_host(network, processes):
    command = [TUGLINE, "node", "--join", f"{network.hosts[0].ip}:{PORT}"]
    status, output = ending(
        network.hosts[1].call(lambda: processes.start(*command, TUGLINE_SECRET=None))
    )
    assert status == 2
    assert "set TUGLINE_SECRET" in output
