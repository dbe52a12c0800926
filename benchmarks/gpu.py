"""Times a training step on one GPU beside PyTorch, and on two beside its pipelining."""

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
    peer_layouts_fastest_first,
    start,
    take_turns,
)
from models import GPU_JOBS

SKIPPED = 77
# Three rounds of the batches, after which the loss shows whether the weights have learned.
WARM_UP_STEPS = 24
LOSS_TOLERANCE = 2e-3
# The mode with CUDA graphs is for a step that waits for the host.
COMPILE_MODES = {"gpt-mini": "reduce-overhead", "gpt2-small": "default"}

# The name in the table, the kind of contender, and its settings.
Entry = tuple[str, str, Settings]


def on_one_gpu(job: str, compiles: bool) -> list[Entry]:
    whole, mode = {"micro_batches": 1, "threads": 1}, COMPILE_MODES[job]
    compiled = f"torch.compile ({mode})", "plain", whole | {"compiles": mode}
    return [("eager", "plain", whole), ("tugline", "default tugline", {}), *[compiled] * compiles]


def on_two_gpus(job: str) -> list[Entry]:
    layout = peer_layouts_fastest_first(job, "cuda")[0]
    return [
        ("torch pipelining ({schedule}, cut {cut})".format(**layout), "peer", layout),
        ("tugline", "tugline", {"stages": 2}),
    ]


def measure(job: str, entries: list[Entry], rounds: int) -> list[Contender]:
    with ExitStack() as stack:
        started = [(stack.enter_context(start(job, kind, "cuda")), s) for _, kind, s in entries]
        contenders = [Contender(*each, SECONDS_PER_TURN, WARM_UP_STEPS) for each in started]
        check_losses(job, contenders, LOSS_TOLERANCE)
        take_turns(contenders, rounds)
    return contenders


def report(job: str, gpus: int, entries: list[Entry], rounds: int) -> Table:
    table = Table(
        *(f"{job} on {gpus}", "ms a step", "speed", "range", "MiB in use", "MiB reserved"),
        *("first step, s", f"loss at {WARM_UP_STEPS}"),
    )
    contenders = measure(job, entries, rounds)
    for (name, _, _), contender in zip(entries, contenders, strict=True):
        # A pipeline's other process is out of this one's sight.
        peaks = [f"{peak:,.0f}" for peak in contender.turns[-1].peaks] if gpus == 1 else ["", ""]
        table.add_row(
            name,
            f"{contender.median_seconds() * 1e3:.2f}",
            *contender.speed_beside(contenders[0]),
            *peaks,
            f"{contender.first_step_seconds:.1f}",
            f"{contender.warm_up_loss:.4f}",
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=GPU_JOBS, action="append", help="by default all")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        print("SKIPPED: there is no GPU")
        sys.exit(SKIPPED)

    console = Console(width=130)
    console.print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    console.print(f"Medians of {arguments.rounds} rounds. Speed is a multiple of the first row's.")
    for job in arguments.job or GPU_JOBS:
        console.print(report(job, 1, on_one_gpu(job, not arguments.no_compile), arguments.rounds))
        if GPU_JOBS[job].cuts and torch.cuda.device_count() > 1:
            console.print(report(job, 2, on_two_gpus(job), arguments.rounds))
    if torch.cuda.device_count() < 2:
        print("SKIPPED two stages: they need two GPUs")


if __name__ == "__main__":
    main()
