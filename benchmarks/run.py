"""Times `DistModel.run` on distilbert beside eager PyTorch and ONNX Runtime, in turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import run_contender
import tugline
from contest import TUNED_FOR_PYTORCH, cpu_name
from run_contender import MODEL, load
from run_onnx import export_onnx

# Until the last contender's threads have stopped spinning.
PAUSE_SECONDS = 0.1
PEERS = {"eager": "eager PyTorch", "onnx": "ONNX Runtime"}


@dataclass(frozen=True)
class Way:
    # A peer, or tugline's pp_degree x mp_degree.
    kind: str
    # For each request or rank.
    threads: int
    clients: int = 1
    # The requests that one call holds.
    batch: int = 1


@dataclass(frozen=True)
class Section:
    """Each of its ways is compared with its fastest eager one."""

    rows: int
    length: int
    # The requests that a turn counts.
    requests: int
    ways: tuple[Way, ...]


SECTIONS = {
    "large": Section(
        rows=8,
        length=128,
        requests=2,
        ways=(
            Way("eager", 2),
            Way("eager", 1, clients=2),
            Way("onnx", 2),
            Way("onnx", 1, clients=2),
            Way("1x1", 2),
            Way("2x1", 1, clients=3),
            Way("1x2", 1),
        ),
    ),
    "small": Section(
        rows=1,
        length=8,
        requests=64,
        ways=(
            Way("eager", 1, clients=2),
            Way("eager", 2, batch=16),
            Way("onnx", 1, clients=2),
            Way("1x1", 2),
            Way("1x1", 2, clients=16),
        ),
    ),
}


def request(section: Section) -> torch.Tensor:
    shape = section.rows, section.length
    return torch.randint(1000, 20_000, shape, generator=torch.Generator().manual_seed(0))


def start(kind: str, folder: Path, stack: ExitStack) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        [sys.executable, run_contender.__file__, kind, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | (TUNED_FOR_PYTORCH if kind in PEERS else {}),
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def take_turn(process: subprocess.Popen[str], section: Section, way: Way, path: str = "") -> float:
    """Requests a second. One answer is saved at `path`, if that is given."""
    time.sleep(PAUSE_SECONDS)
    line = json.dumps([way.threads, way.clients, way.batch, section.requests, path])
    print(line, file=process.stdin, flush=True)
    if not process.stdout or not (rate := process.stdout.readline()):
        sys.exit(f"{way} has died; its error is above")
    return float(rate)


def measure(
    section: Section, processes: dict[str, subprocess.Popen[str]], folder: Path, rounds: int
) -> dict[Way, list[float]]:
    np.save(folder / "request.npy", request(section).numpy())
    answers = []
    for way in section.ways:
        take_turn(processes[way.kind], section, way, str(folder / "answer.npy"))
        answers.append(np.load(folder / "answer.npy")[: section.rows])
        if not np.allclose(answers[-1], answers[0], rtol=0, atol=1e-4):
            sys.exit(f"{MODEL}: {way} does not answer as {section.ways[0]} does")

    rates: dict[Way, list[float]] = {way: [] for way in section.ways}
    for _ in range(rounds):
        for way in section.ways:
            rates[way].append(take_turn(processes[way.kind], section, way))
    return rates


def report(section: Section, rates: dict[Way, list[float]], table: Table) -> None:
    ways = section.ways
    best = max((rates[way] for way in ways if way.kind == "eager"), key=statistics.median)
    for way in ways:
        ratios = sorted(ours / theirs for ours, theirs in zip(rates[way], best, strict=True))
        name = PEERS.get(way.kind, f"tugline {way.kind}")
        table.add_row(
            f"requests of {section.rows}x{section.length} tokens" if way is ways[0] else "",
            name if way.batch == 1 else f"{name}, in batches of {way.batch}",
            str(way.threads),
            str(way.clients),
            f"{statistics.median(rates[way]):.3g}",
            f"{statistics.median(ratios):.2f}",
            f"{ratios[0]:.2f}-{ratios[-1]:.2f}",
            end_section=way is ways[-1],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(SECTIONS), help="default: both")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    table = Table(
        *("", "contender", "threads", "clients", "a second", "speed", "range"),
        title=f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}",
        caption=f"Medians of {arguments.rounds} rounds. Speed is a multiple of eager's best.",
    )
    sections = [SECTIONS[arguments.only]] if arguments.only else list(SECTIONS.values())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kinds = {way.kind for section in sections for way in section.ways}
        processes = {kind: start(kind, folder, stack) for kind in kinds}
        model, ids = load(), request(SECTIONS["large"])
        tugline.export(model, {"input_ids": ids}, folder / "tugline")
        export_onnx(model, ids, folder / "model.onnx")
        for section in sections:
            report(section, measure(section, processes, folder, arguments.rounds), table)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
