"""Times a training step on one GPU beside eager PyTorch, and on two beside its pipelining."""

import argparse
import sys
from contextlib import ExitStack

import torch
from rich.console import Console
from rich.table import Table

from contest import (
    SECONDS_PER_TURN,
    Contender,
    Settings,
    check_losses,
    cpu_name,
    peer_layouts_fastest_first,
    start,
    take_turns,
)
from models import JOBS

JOB = "gpt-mini"
SKIPPED = 77
# Three rounds of the batches, after which the loss shows whether the weights have learned.
WARM_UP_STEPS = 24
LOSS_TOLERANCE = 2e-3

# The name in the table, the kind of contender, and its settings.
Entry = tuple[str, str, Settings]


def on_one_device() -> list[Entry]:
    pieces = JOBS[JOB].micro_batches
    return [
        (f"eager, {pieces} micro-batches", "plain", {"pieces": pieces, "threads": 1}),
        (f"tugline, {pieces} micro-batches", "tugline", {"stages": 1}),
        ("eager, the batch in one piece", "plain", {"pieces": 1, "threads": 1}),
    ]


def on_two_devices(device: str) -> list[Entry]:
    layout = peer_layouts_fastest_first(JOB, device)[0]
    return [
        ("torch pipelining ({schedule}, cut {cut})".format(**layout), "peer", layout),
        ("tugline", "tugline", {"stages": 2}),
    ]


def measure(device: str, entries: list[Entry], rounds: int) -> list[Contender]:
    with ExitStack() as stack:
        started = [(stack.enter_context(start(JOB, kind, device)), s) for _, kind, s in entries]
        contenders = [Contender(*each, SECONDS_PER_TURN, WARM_UP_STEPS) for each in started]
        check_losses(JOB, contenders, LOSS_TOLERANCE)
        take_turns(contenders, rounds)
    return contenders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out this script"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    device = arguments.device
    count = torch.cuda.device_count() if device == "cuda" else 2
    if count == 0:
        print("SKIPPED: there is no GPU")
        sys.exit(SKIPPED)

    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu_name()
    table = Table(
        *("devices", JOB, "ms a step", "speed", "range", f"loss at step {WARM_UP_STEPS}"),
        title=f"{hardware}, torch {torch.__version__}",
        caption=f"Medians of {arguments.rounds} rounds. Speed is a multiple of the first row's.",
    )
    for devices in range(1, min(count, 2) + 1):
        print(f"measuring on {devices} of the devices", file=sys.stderr)
        entries = on_one_device() if devices == 1 else on_two_devices(device)
        contenders = measure(device, entries, arguments.rounds)
        for (name, _, _), contender in zip(entries, contenders, strict=True):
            table.add_row(
                str(devices),
                name,
                f"{contender.median_seconds() * 1e3:.2f}",
                *contender.speed_beside(contenders[0]),
                f"{contender.warm_up_loss:.4f}",
                end_section=contender is contenders[-1],
            )
    Console(width=110).print(table)
    if count < 2:
        print("SKIPPED two stages: they need two GPUs")


if __name__ == "__main__":
    main()
