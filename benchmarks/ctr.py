"""Times click-through training from a text file, beside PyTorch with its data in memory."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

import ctr_peers as peers
from contest import TUNED_FOR_PYTORCH, cpu_name

ROUNDS = 3
EXAMPLES = 2_000_000
# Their speed does not depend on how long they run.
PEERS_EXAMPLES = 300_000

JOB = f"""
kind = "ctr"

[data]
train = ["train.txt"]
format = "slots"
label = "click"

[model]
dim = {peers.DIM}
hidden = {list(peers.HIDDEN)}

[train]
batch_size = {peers.BATCH}
"""


def write_data(folder: Path) -> None:
    keys, labels = peers.generate(EXAMPLES)
    line = "click:%d " + " ".join(f"{slot}:%d" for slot in range(1, peers.SLOTS + 1)) + "\n"
    with (folder / "train.txt").open("w") as file:
        for rows in torch.cat([labels.long()[:, None], keys], 1).split(100_000):
            file.writelines(line % tuple(row) for row in rows.tolist())
    torch.save((keys[:PEERS_EXAMPLES].clone(), labels[:PEERS_EXAMPLES].clone()), folder / "data.pt")
    (folder / "job.toml").write_text(JOB)


def ours(folder: Path) -> float:
    command = [sys.executable, "-m", "tugline", "run", "job.toml", "--report", "report.json"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return float(json.loads((folder / "report.json").read_text())["train"]["examples_per_s"])


def theirs(folder: Path, python: str, peer: str, threads: int) -> float:
    command = [python, "-W", "ignore", peers.__file__, peer, str(folder / "data.pt"), str(threads)]
    return float(subprocess.check_output(command, env=os.environ | TUNED_FOR_PYTORCH))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torchrec",
        metavar="PYTHON",
        help="also time TorchRec, in an environment that has it and the torch that it needs",
    )
    torchrec = parser.parse_args().torchrec
    # Each counts with its better number of threads.
    contenders = {
        "EmbeddingBag(sparse=True), Adagrad": [(sys.executable, "bag", n) for n in (1, 2)],
        "hand-tuned, two lock-free processes": [(sys.executable, "lock-free", 1)],
    }
    if torchrec:
        contenders["TorchRec's fused tables"] = [(torchrec, "torchrec", n) for n in (1, 2)]

    print("measuring click-through training", file=sys.stderr)
    tugline: list[float] = []
    measured: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder)
        for _ in range(ROUNDS):
            tugline.append(ours(folder))
            for way in itertools.chain(*contenders.values()):
                measured[way].append(theirs(folder, *way))
    best = {
        label: max((measured[way] for way in ways), key=statistics.median)
        for label, ways in contenders.items()
    }
    table = Table("", "examples a second", "tugline's multiple", "range", title=cpu_name())
    for label, rates in ({"tugline, from text": tugline} | best).items():
        ratios = sorted(a / b for a, b in zip(tugline, rates, strict=True))
        figures = f"{statistics.median(rates):,.0f}", f"{statistics.median(ratios):.2f}"
        table.add_row(label, *figures, f"{ratios[0]:.2f}-{ratios[-1]:.2f}")
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
