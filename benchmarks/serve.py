"""Times served models beside eager PyTorch and ONNX Runtime, in turns."""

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
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

import serve_contender
import tugline
from contest import TUNED_FOR_PYTORCH, cpu_name
from serve_contender import MODELS, load
from serve_onnx import export_onnx

# Until the last contender's threads have stopped spinning.
PAUSE_SECONDS = 0.1
PROMPT = "The tugboat left the harbour at dawn, and its captain said that"
PEERS = {"eager": "eager PyTorch", "onnx": "ONNX Runtime"}


@dataclass(frozen=True)
class Way:
    # A peer, or tugline's pp_degree x mp_degree.
    kind: str
    # For each request or rank.
    threads: int
    clients: int = 1
    # The sequences that one call generates.
    rows: int = 1


# Each way is compared with the fastest eager way of its section.
SECTIONS = {
    "encode": {
        "distilbert, requests of 8x128 tokens": [
            Way("eager", 2),
            Way("eager", 1, clients=2),
            Way("onnx", 2),
            Way("onnx", 1, clients=2),
            Way("1x1", 2),
            Way("2x1", 1, clients=3),
            Way("1x2", 1),
        ]
    },
    "generate": {
        "distilgpt2, tokens of one sequence": [
            Way("eager", 2),
            Way("onnx", 2),
            Way("1x1", 2),
            Way("2x1", 1),
            Way("1x2", 1),
        ],
        "distilgpt2, tokens of 3 sequences": [
            Way("eager", 2, rows=3),
            Way("1x1", 2, clients=3),
            Way("2x1", 1, clients=3),
        ],
    },
}


def request(job: str) -> torch.Tensor:
    if job == "encode":
        return torch.randint(1000, 20_000, (8, 128), generator=torch.Generator().manual_seed(0))
    tokenizer: Any = AutoTokenizer.from_pretrained(MODELS[job])
    return torch.tensor([tokenizer.encode(PROMPT)])


def start(job: str, kind: str, folder: Path, stack: ExitStack) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        [sys.executable, serve_contender.__file__, job, kind, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | (TUNED_FOR_PYTORCH if kind in PEERS else {}),
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def take_turn(process: subprocess.Popen[str], way: Way, answer_path: str = "") -> float:
    time.sleep(PAUSE_SECONDS)
    line = json.dumps([way.threads, way.clients, way.rows, answer_path])
    print(line, file=process.stdin, flush=True)
    if not process.stdout or not (rate := process.stdout.readline()):
        sys.exit(f"{way} has died; its error is above")
    return float(rate)


def measure(job: str, rounds: int) -> dict[Way, list[float]]:
    ways = [way for section in SECTIONS[job].values() for way in section]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {kind: start(job, kind, folder, stack) for kind in {way.kind for way in ways}}
        model, ids = load(job), request(job)
        np.save(folder / "request.npy", ids.numpy())
        tugline.export(model, {"input_ids": ids}, folder / "tugline")
        export_onnx(job, model, ids, folder / "model.onnx")

        answers = []
        for way in ways:
            take_turn(processes[way.kind], way, str(folder / "answer.npy"))
            answers.append(np.load(folder / "answer.npy"))
            # Tokens are integers, and so must be equal.
            if not np.allclose(answers[-1], answers[0], rtol=0, atol=1e-4):
                sys.exit(f"{MODELS[job]}: {way} does not answer as {ways[0]} does")

        rates: dict[Way, list[float]] = {way: [] for way in ways}
        for _ in range(rounds):
            for way in ways:
                rates[way].append(take_turn(processes[way.kind], way))
        return rates


def report(title: str, ways: list[Way], rates: dict[Way, list[float]], table: Table) -> None:
    best = max((rates[way] for way in ways if way.kind == "eager"), key=statistics.median)
    for way in ways:
        ratios = sorted(ours / theirs for ours, theirs in zip(rates[way], best, strict=True))
        name = PEERS.get(way.kind, f"tugline {way.kind}")
        table.add_row(
            title if way is ways[0] else "",
            name if way.rows == 1 else f"{name}, batched",
            str(way.threads),
            str(way.clients),
            f"{statistics.median(rates[way]):.3g}",
            f"{statistics.median(ratios):.2f}",
            f"{ratios[0]:.2f}-{ratios[-1]:.2f}",
            end_section=way is ways[-1],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(MODELS), help="default: both")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    table = Table(
        *("", "contender", "threads", "clients", "a second", "speed", "range"),
        title=f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}",
        caption=f"Medians of {arguments.rounds} rounds. Speed is a multiple of eager's best.",
    )
    for job in [arguments.only] if arguments.only else MODELS:
        print(f"measuring {MODELS[job]}", file=sys.stderr)
        rates = measure(job, arguments.rounds)
        for title, ways in SECTIONS[job].items():
            report(title, ways, rates, table)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
