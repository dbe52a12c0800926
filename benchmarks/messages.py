"""Times the runtime's messages and all-reduces, beside Gloo's and in turns."""

import itertools
import operator
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import all_reduce
from contest import cpu_name
from hosts import start_node
from tugline import Cluster, FleetExecutor, Program, Scope, TaskNode
from two_ranks import two_ranks

ROUNDS = 15
CHAIN_TASKS = 16
CHAIN_MICRO_STEPS = 10_000
# For a tensor of one element and for one of 64 MB: its elements, and the trips of a turn.
SMALL, LARGE = (1, 2_000), (16_000_000, 8)

# Returns the seconds of one turn.
Turn = Callable[[], float]


def compute(program: Program | None, rank: int, micro_steps: int) -> TaskNode:
    node = TaskNode(program, rank, micro_steps, 1)
    node.set_type("Compute")
    return node


def connect(source: TaskNode, target: TaskNode, buffer_size: int) -> None:
    source.add_downstream_task(target.task_id(), buffer_size)
    target.add_upstream_task(source.task_id(), buffer_size)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextmanager
def graph(
    nodes: list[TaskNode],
    micro_steps: int,
    scope: Scope,
    over_tcp: bool = False,
    feeds: Sequence[list[dict[str, torch.Tensor]] | None] = (None,),
) -> Iterator[Turn]:
    """A turn runs it once for each of `feeds`."""
    with ExitStack() as stack:
        cluster = Cluster(f"127.0.0.1:{free_port()}", 60) if over_tcp else None
        if cluster:
            start_node(stack, cluster.listen, TUGLINE_HOST="another")
        executor = stack.enter_context(FleetExecutor(threads=1, cluster=cluster))
        executor.init("graph", None, scope, "cpu", micro_steps, nodes)

        def turn() -> float:
            start = time.perf_counter()
            for feed in feeds:
                executor.run("graph", feed)
            return time.perf_counter() - start

        yield turn


def empty_chain() -> list[TaskNode]:
    nodes = [compute(None, 0, CHAIN_MICRO_STEPS) for _ in range(CHAIN_TASKS)]
    for source, target in itertools.pairwise(nodes):
        connect(source, target, 2)
    return nodes


def ping_pong(over_tcp: bool) -> AbstractContextManager[Turn]:
    """A tensor of one element goes to rank 1, and another comes back."""
    scope, (elements, trips) = Scope(), SMALL
    scope["ball"] = ball = torch.ones(elements)
    programs = [
        Program.from_function(lambda ball: {"ping": -ball}, {"ball": ball}),
        Program.from_function(lambda ping: {"pong": -ping}, {"ping": ball}),
        Program.from_function(lambda pong: {"end": -pong}, {"pong": ball}),
    ]
    serve, answer, catch = (compute(each, i % 2, trips) for i, each in enumerate(programs))
    connect(serve, answer, 1)
    connect(answer, catch, 1)
    # The next trip begins only when this one is over.
    connect(serve, catch, 1)
    return graph([serve, answer, catch], trips, scope, over_tcp)


def bulk() -> AbstractContextManager[Turn]:
    """Each run feeds a large tensor to rank 1, and ends when that has answered."""
    elements, trips = LARGE
    feed = {"ball": torch.ones(elements)}
    program = Program.from_function(lambda ball: {"last": -ball[-1]}, feed)
    return graph([compute(program, 1, 1)], 1, Scope(), over_tcp=True, feeds=[[feed]] * trips)


def serve_gloo(rank: int, rendezvous: str, policy: int) -> None:
    os.sched_setscheduler(0, policy, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    balls = {elements: torch.ones(elements) for elements, _ in (SMALL, LARGE)}
    first, second = (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send)
    for line in sys.stdin:
        elements, trips = map(int, line.split())
        ping, pong = balls[elements], balls[1]
        dist.barrier()
        start = time.perf_counter()
        for _ in range(trips):
            first(ping, 1 - rank)
            second(pong, 1 - rank)
        print(time.perf_counter() - start, flush=True)
    dist.destroy_process_group()


@contextmanager
def gloo(policy: int) -> Iterator[Callable[[int, int], float]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        two_ranks(__file__, f"{folder}/rendezvous", policy, {}) as turn,
    ):
        yield lambda elements, trips: min(turn(elements, trips))


def main() -> None:
    print("measuring messages", file=sys.stderr)
    with ExitStack() as stack:
        graphs = [
            graph(empty_chain(), CHAIN_MICRO_STEPS, Scope()),
            ping_pong(over_tcp=False),
            ping_pong(over_tcp=True),
            bulk(),
        ]
        contenders = [stack.enter_context(each) for each in graphs]
        peers = [stack.enter_context(gloo(policy)) for policy in (os.SCHED_OTHER, os.SCHED_BATCH)]
        contenders += [partial(peer, *size) for size in (SMALL, LARGE) for peer in peers]
        # The first round only warms up.
        rounds = [[turn() for turn in contenders] for _ in range(1 + ROUNDS)][1:]
    chain, memory, small, large, *gloos = zip(*rounds, strict=True)
    gloo_small, gloo_large = (min(pair, key=statistics.median) for pair in (gloos[:2], gloos[2:]))

    table = Table("", "median", "range", title=cpu_name(), caption=f"{ROUNDS} rounds")

    def add_row(name: str, values: list[float]) -> None:
        low, middle, high = (pick(values) for pick in (min, statistics.median, max))
        table.add_row(name, f"{middle:.3g}", f"{low:.3g}-{high:.3g}")

    # A data message and a credit on each edge. Those of the Source and the Sink are not counted.
    messages = 2 * (CHAIN_TASKS - 1) * CHAIN_MICRO_STEPS
    add_row("empty chain, million messages a second", [messages / s / 1e6 for s in chain])
    for name, turns in ("shared memory", memory), ("TCP", small), ("Gloo", gloo_small):
        add_row(f"round trip, {name}, microseconds", [s / SMALL[1] * 1e6 for s in turns])
        if turns is not gloo_small:
            add_row("  as a share of Gloo's", list(map(operator.truediv, turns, gloo_small)))
    gigabytes = 4 * LARGE[0] * LARGE[1] / 1e9
    add_row("64 MB, TCP, GB a second", [gigabytes / s for s in large])
    add_row("  as a multiple of Gloo's", list(map(operator.truediv, gloo_large, large)))
    add_row("64 MB, Gloo, GB a second", [gigabytes / s for s in gloo_large])
    Console(width=110).print(table)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
        all_reduce.main()
    else:
        serve_gloo(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
