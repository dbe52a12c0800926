"""A sparse table's memory while it grows, and how its time scales. `./dev bench table`."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import tugline

DIM = 8
BATCH = 100_000
# The keys that are pulled, and pushed, at random from the full table.
SAMPLE = 2_000_000
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
STORED = {"sgd": DIM, "adagrad": 2 * DIM}


def keys_of(numbers: np.ndarray) -> np.ndarray:
    """Distinct for distinct numbers, and all over the 64 bits."""
    return numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def measure(optimizer: Any, rows: int, clock: str) -> dict[str, float]:
    gradients = np.ones((BATCH, DIM), np.float32)
    with tugline.SparseTable(DIM, shards=2, optimizer=optimizer) as table:
        before = psutil.Process().memory_info().rss
        figures = {}
        phases: dict[str, Callable[[np.ndarray], object]] = {
            "fill": table.pull,
            "pull": table.pull,
            "push": lambda k: table.push(k, gradients),
        }
        order = np.random.default_rng(0)
        for name, call in phases.items():
            figures[name] = 0.0
            for first in range(0, rows if name == "fill" else SAMPLE, BATCH):
                # In their order of arrival, rows would be read as they lie in memory.
                fresh = np.arange(first, first + BATCH)
                keys = keys_of(fresh if name == "fill" else order.integers(0, rows, BATCH))
                began = CLOCKS[clock]()
                call(keys)
                figures[name] += CLOCKS[clock]() - began
            figures[name] *= 1 if name == "fill" else rows / SAMPLE
        assert len(table) == rows
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return figures | {"memory": (peak - before) / (rows * (8 + 4 * STORED[optimizer]))}


def time_saves(rows: int) -> None:
    with tugline.SparseTable(DIM, shards=2) as table, tempfile.TemporaryDirectory() as folder:

        def save(label: str, delta: bool) -> None:
            began = time.perf_counter()
            table.save(folder, delta=delta)
            print(f"save of {rows:,} adagrad rows, {label}: {time.perf_counter() - began:.2f} s")

        for first in range(0, rows, BATCH):
            table.pull(keys_of(np.arange(first, first + BATCH)))
        save("whole", delta=False)
        table.shrink()
        keys = keys_of(np.arange(0, rows, 100))
        table.push(keys, np.ones((len(keys), DIM), np.float32))
        save("delta after a shrink and an update of 1%", delta=True)


def best_of(repeats: int, optimizer: str, rows: int, clock: str) -> dict[str, float]:
    """Each run has a process of its own, for the sake of its peak memory."""
    command = [
        sys.executable,
        __file__,
        "--measure",
        optimizer,
        "--rows",
        str(rows),
        "--clock",
        clock,
    ]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(repeats)]
    return {name: (max if name == "memory" else min)(run[name] for run in runs) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000, help="a multiple of a million")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--clock", choices=list(CLOCKS), default="wall", help="cpu: on a busy machine"
    )
    parser.add_argument("--measure", choices=list(STORED), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure, options.rows, options.clock)))
        return
    if options.rows <= 0 or options.rows % (10 * BATCH) or options.repeats <= 0:
        parser.error("--rows must be a multiple of a million, and --repeats at least 1")
    print(
        f"dim {DIM}, 2 shards in one process, {BATCH:,} keys a call; in millions of keys a second"
    )
    print(f"{'optimizer':<10}{'rows':>12}{'fill':>8}{'pull':>8}{'push':>8}  peak / keys and values")
    for optimizer in STORED:
        runs = {
            n: best_of(options.repeats, optimizer, n, options.clock)
            for n in (options.rows // 10, options.rows)
        }
        phases = ("fill", "pull", "push")
        for rows, run in runs.items():
            rates = "".join(f"{rows / run[phase] / 1e6:8.1f}" for phase in phases)
            print(f"{optimizer:<10}{rows:>12,}{rates}  {run['memory']:.2f}")
        small, large = runs.values()
        ratios = "".join(f"{large[phase] / small[phase]:8.1f}" for phase in phases)
        print(f"{'times as long':>22}{ratios}")
    time_saves(options.rows // 10)


if __name__ == "__main__":
    main()
