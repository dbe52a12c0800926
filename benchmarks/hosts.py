"""Times gpt-mini on two hosts whose link has a delay, beside the same job on one host, in turns."""

import itertools
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from rich.console import Console
from rich.table import Table

import tugline
from contender import open_pipeline
from contest import cpu_name
from models import JOBS
from namespaces import Network

JOB = JOBS["gpt-mini"]
DELAY = 0.002
ROUNDS = 20
STEPS_IN_A_TURN = 3


def start_node(stack: ExitStack, address: str, **environment: str) -> None:
    command = [sys.executable, "-m", "tugline", "node", "--join", address]
    node = stack.enter_context(subprocess.Popen(command, env=os.environ | environment))
    stack.callback(node.kill)


def turns_of(pipe: tugline.Pipeline) -> Callable[[], float]:
    batches = itertools.cycle(JOB.batches())

    def turn() -> float:
        start = time.perf_counter()
        for batch in itertools.islice(batches, STEPS_IN_A_TURN):
            pipe.step(batch)
        return (time.perf_counter() - start) / STEPS_IN_A_TURN

    return turn


def main() -> None:
    print("measuring a link with a delay", file=sys.stderr)
    os.environ["TUGLINE_SECRET"] = secrets.token_hex(32)
    with ExitStack() as stack:
        try:
            here, there = stack.enter_context(Network(2, DELAY)).hosts
        except OSError as error:
            print(f"skipped, for lack of network namespaces: {error}", file=sys.stderr)
            return
        cluster = tugline.Cluster(f"{here.ip}:7600", join_timeout=60)
        there.call(lambda: start_node(stack, cluster.listen))
        pipes = [open_pipeline(JOB), here.call(lambda: open_pipeline(JOB, cluster=cluster))]
        turns = [turns_of(stack.enter_context(pipe)) for pipe in pipes]
        # The first round only warms up.
        rounds = [[turn() for turn in turns] for _ in range(1 + ROUNDS)][1:]

    table = Table("gpt-mini", "median", "range", title=cpu_name(), caption=f"{ROUNDS} rounds")
    for name, values in {
        "one host, ms a step": [near * 1e3 for near, _ in rounds],
        f"two hosts, {DELAY * 1e3:g} ms each way, ms a step": [far * 1e3 for _, far in rounds],
        "share of the speed that is kept": [near / far for near, far in rounds],
    }.items():
        table.add_row(
            name, f"{statistics.median(values):.3g}", f"{min(values):.3g}-{max(values):.3g}"
        )
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
