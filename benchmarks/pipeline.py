"""Times a training step of tugline, torch.distributed.pipelining and plain PyTorch, in turns."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from models import JOBS

WARM_UP_STEPS = 3
SECONDS_PER_TURN = 0.6
SECONDS_PER_TUNING_TURN = 0.2
TUNING_ROUNDS = 9
# PyTorch is faster when malloc keeps its memory. tugline runs as a user would run it, untuned.
TUNED_FOR_PYTORCH = {
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "GLOO_SOCKET_IFNAME": "lo",
}

Settings = dict[str, Any]
Processes = list[subprocess.Popen[str]]


@dataclass
class Turn:
    seconds: float
    loss: float
    peaks: list[float]


class Contender:
    """One way to train. Its processes are idle between its turns."""

    def __init__(
        self,
        processes: Processes,
        settings: Settings,
        seconds_per_turn: float,
        warm_up_steps: int = WARM_UP_STEPS,
    ) -> None:
        self.settings = settings
        self.turns: list[Turn] = []
        self._processes = processes
        self.warm_up_loss = self._ask(warm_up_steps).loss
        self._steps = max(1, round(seconds_per_turn / self._ask(1).seconds))

    def take_turn(self) -> None:
        self.turns.append(self._ask(self._steps))

    def median_seconds(self) -> float:
        return statistics.median(turn.seconds for turn in self.turns)

    def speed_beside(self, other: "Contender") -> tuple[str, str]:
        """The median multiple of the other's speed, and the range."""
        # Within a round, so that a slow spell of the machine hits both sides of the ratio.
        pairs = zip(other.turns, self.turns, strict=True)
        ratios = sorted(theirs.seconds / ours.seconds for theirs, ours in pairs)
        spread = "" if self is other else f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
        return f"{statistics.median(ratios):.2f}", spread

    def _ask(self, steps: int) -> Turn:
        request = json.dumps({"settings": self.settings, "steps": steps})
        for process in self._processes:
            print(request, file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in self._processes if process.stdout]
        if not all(lines):
            sys.exit("a contender has died; its error is above")
        turns = [Turn(**json.loads(line)) for line in lines]
        peaks = [peak for turn in turns for peak in turn.peaks]
        return Turn(max(turn.seconds for turn in turns), turns[-1].loss, peaks)


@contextmanager
def start(job: str, kind: str, device: str = "cpu") -> Iterator[Processes]:
    environment = os.environ | ({} if kind == "tugline" else TUNED_FOR_PYTORCH)
    # NCCL would log among the answers.
    environment.setdefault("NCCL_DEBUG_FILE", "/dev/stderr")
    script = Path(__file__).with_name("contender.py")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes = [
            subprocess.Popen(
                [sys.executable, script, job, kind, device, str(rank), f"{folder}/rendezvous"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                text=True,
            )
            for rank in range(2 if kind == "peer" else 1)
        ]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        yield processes


def take_turns(contenders: list[Contender], rounds: int) -> None:
    for _ in range(rounds):
        for contender in contenders:
            contender.take_turn()


def check_losses(job: str, contenders: list[Contender], tolerance: float) -> None:
    losses = [contender.warm_up_loss for contender in contenders]
    if not all(math.isclose(loss, losses[0], rel_tol=tolerance) for loss in losses):
        sys.exit(f"{job}: the contenders do not train alike; their losses are {losses}")


def peer_layouts_fastest_first(job: str, device: str = "cpu") -> list[Settings]:
    """Tried in other processes than those that are measured, whose peak memory it would raise."""
    layouts = [{"schedule": s, "cut": cut} for s in ("1F1B", "GPipe") for cut in JOBS[job].cuts]
    with start(job, "peer", device) as processes:
        contenders = [Contender(processes, each, SECONDS_PER_TUNING_TURN) for each in layouts]
        take_turns(contenders, TUNING_ROUNDS)
    return [each.settings for each in sorted(contenders, key=Contender.median_seconds)]


def measure(job: str, rounds: int, table: Table) -> None:
    loops = [{"pieces": JOBS[job].micro_batches, "threads": count} for count in (1, 2)]
    # Noise can mislead the tuning, so the peer's two best layouts both take part.
    entries = [("peer", layout) for layout in peer_layouts_fastest_first(job)[:2]]
    entries += [("tugline", {"numerics": numerics}) for numerics in ("fast", "exact")]
    entries += [("plain", loop) for loop in loops]

    with ExitStack() as stack:
        started = [(stack.enter_context(start(job, kind)), settings) for kind, settings in entries]
        contenders = [Contender(*each, SECONDS_PER_TURN) for each in started]
        check_losses(job, contenders, tolerance=1e-2)
        take_turns(contenders, rounds)

    peer = min(contenders[:2], key=Contender.median_seconds)
    fast, exact = contenders[2:4]
    plain = min(contenders[4:], key=Contender.median_seconds)
    for name, contender in (
        ("torch pipelining ({schedule}, cut {cut})", peer),
        ("tugline, {numerics}", fast),
        ("tugline, {numerics}", exact),
        ("plain loop (threads: {threads})", plain),
    ):
        table.add_row(
            job if contender is peer else "",
            name.format(**contender.settings),
            f"{contender.median_seconds() * 1e3:.1f}",
            *contender.speed_beside(peer),
            " + ".join(f"{peak:.0f}" for peak in contender.turns[-1].peaks),
            end_section=contender is plain,
        )


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return (
        f"{cpu.get('model name', 'unknown CPU')} (family {cpu.get('cpu family')}, model "
        f"{cpu.get('model')}, {torch.backends.cpu.get_cpu_capability()})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default all")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"no job {unknown.pop()!r}; there are {', '.join(JOBS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    table = Table(
        *("job", "2 stages of 1 thread", "ms a step", "speed", "range", "peak MiB by process"),
        title=f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}",
        caption=f"Medians of {arguments.rounds} rounds. Speed is a multiple of torch pipelining's.",
    )
    for job in arguments.jobs or JOBS:
        print(f"measuring {job}", file=sys.stderr)
        measure(job, arguments.rounds, table)
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
