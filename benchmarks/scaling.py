"""Times a step at ten times the layers, micro-batches and rows, and simulates large jobs."""

import argparse
import math
import statistics
import time
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import torch
from rich.console import Console
from rich.table import Table

from contender import open_pipeline
from contest import cpu_name
from models import JOBS, Job, gpt_mini, tokens

WORDS, LENGTH, WIDTH = 1024, 64, 256
ROWS_IN_A_MICRO_BATCH = 2
LAYERS_IN_A_STAGE = 2
BYTES_OF_A_LAYER = 4 * 12 * WIDTH**2
# As in runtime/rpc/relay.h.
FAN_OUT = 4
# Stages, replicas, and the micro-batches of each replica.
LAYOUTS = [(2, 1, 8), (8, 1, 32), (64, 1, 256), (64, 4, 256), (64, 16, 256)]


def gpt(layers: int, rows: int, micro_batches: int) -> Job:
    return replace(
        JOBS["gpt-mini"],
        layers=partial(gpt_mini, layers),
        make_batch=partial(tokens, WORDS, rows, LENGTH),
        micro_batches=micro_batches,
    )


def seconds_of(job: Job, stages: int = 2) -> tuple[float, float]:
    """The first step, with the start of the nodes and the capture, and a later one."""
    batch = job.make_batch()
    times = [time.perf_counter()]
    with open_pipeline(job, stages) as pipe:
        while len(times) < 5 or time.perf_counter() - times[1] < 2:
            pipe.step(batch)
            times.append(time.perf_counter())
    return times[1] - times[0], statistics.median(
        later - earlier for earlier, later in pairwise(times[1:])
    )


def growth() -> Table:
    table = Table("layers", "rows", "micro-batches", "first step, s", "ms a step", "multiple")
    table.title = f"Measured: gpt-mini on two stages, {cpu_name()}"
    seconds_of(gpt(1, 2, 2))  # The first capture imports much of torch.
    sizes = [(4, 20, 2), (40, 20, 2), (4, 200, 2), (4, 20, 20), (4, 200, 20)]
    times = [seconds_of(gpt(*size)) for size in sizes]
    for size, (first, step) in zip(sizes, times, strict=True):
        table.add_row(
            *map(str, size), f"{first:.1f}", f"{step * 1e3:.0f}", f"{step / times[0][1]:.2f}"
        )
    return table


@dataclass(frozen=True)
class Network:
    message_seconds: float
    bytes_a_second: float

    def seconds(self, size: float) -> float:
        return self.message_seconds + size / self.bytes_a_second


def pipeline_seconds(stages: int, micro_batches: int, work: float, hop: float) -> float:
    """Under 1F1B. A micro-batch's forward pass takes a third of a stage's `work` on it."""

    @cache
    def order(stage: int) -> list[tuple[bool, int]]:
        ahead = min(stages - stage, micro_batches)
        passes = [(True, micro_batch) for micro_batch in range(ahead)]
        for micro_batch in range(micro_batches):
            passes += [(False, micro_batch)] + [(True, micro_batch + ahead)] * (
                micro_batch + ahead < micro_batches
            )
        return passes

    ends: dict[tuple[int, bool, int], float] = {}
    clocks, done = [0.0] * stages, [0] * stages
    while done[0] < 2 * micro_batches:
        for stage in range(stages):
            if done[stage] == 2 * micro_batches:
                continue
            is_forward, micro_batch = order(stage)[done[stage]]
            sender = stage - 1 if is_forward else stage + 1
            if 0 <= sender < stages:
                if (sent := ends.get((sender, is_forward, micro_batch))) is None:
                    continue
                clocks[stage] = max(clocks[stage], sent + hop)
            clocks[stage] += work / 3 if is_forward else 2 * work / 3
            ends[stage, is_forward, micro_batch] = clocks[stage]
            done[stage] += 1
    return clocks[0]


def tree_messages(ranks: int) -> int:
    """The messages that follow each other between a tree's root and its farthest rank."""
    children = min(ranks - 1, FAN_OUT)
    return children and children + tree_messages(math.ceil((ranks - 1) / children))


def projection(network: Network) -> Table:
    micro_batches = 8
    without, with_layers = (
        seconds_of(gpt(layers, ROWS_IN_A_MICRO_BATCH * micro_batches, micro_batches), stages=1)[1]
        for layers in (0, LAYERS_IN_A_STAGE)
    )
    work = (with_layers - without) / micro_batches
    hop = network.seconds(4 * ROWS_IN_A_MICRO_BATCH * LENGTH * WIDTH)
    table = Table("stages", "nodes", "micro-batches", "passes, ms", "reduce, ms", "control, ms")
    table.add_column("busy")
    table.title = f"Simulated: {work * 1e3:.1f} ms of work for each stage and micro-batch"
    for stages, replicas, micro_batches in LAYOUTS:
        passes = pipeline_seconds(stages, micro_batches, work, hop)
        # A ring, none of which is hidden behind the passes.
        share = LAYERS_IN_A_STAGE * BYTES_OF_A_LAYER / replicas
        reduce = 2 * (replicas - 1) * network.seconds(share)
        # The start, the votes and the answers take the tree of ranks. The decision takes that of
        # replicas, and each one's commit then tells its stages one after another.
        hops = 3 * tree_messages(stages * replicas) + tree_messages(replicas) + stages - 1
        control = hops * network.message_seconds
        table.add_row(
            *map(str, (stages, stages * replicas, micro_batches)),
            *(f"{seconds * 1e3:.0f}" for seconds in (passes, reduce, control)),
            f"{micro_batches * work / (passes + reduce + control):.0%}",
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--round-trip-us", 109.0), ("--gigabytes-a-second", 2.3)):
        parser.add_argument(flag, type=float, default=default, help="from ./dev bench messages")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    network = Network(arguments.round_trip_us / 2e6, arguments.gigabytes_a_second * 1e9)
    Console(width=110).print(growth(), projection(network))


if __name__ == "__main__":
    main()
