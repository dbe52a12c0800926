"""Runs ways to train a job in processes of their own, which take turns."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from contender import IN_PAIRS
from models import JOBS

WARM_UP_STEPS = 3
SECONDS_PER_TURN = 0.6
SECONDS_PER_TUNING_TURN = 0.2
TUNING_ROUNDS = 9
MOST_TUNING_SECONDS = 15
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
    # In MiB: each process's, or on a GPU what torch has allocated and what it has reserved.
    peaks: list[float]
    # Seconds for the whole turn, with the making of the model if it is the first.
    in_all: float
    # What tugline's planner has chosen.
    layout: str = ""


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
        self.first_step_seconds = self._ask(1).in_all
        self._ask(warm_up_steps - 2)
        last = self._ask(1)
        self.warm_up_loss = last.loss
        self._steps = max(1, round(seconds_per_turn / last.seconds))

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
        slowest = max(turns, key=lambda turn: turn.seconds)
        return Turn(slowest.seconds, turns[-1].loss, peaks, slowest.in_all, slowest.layout)


@contextmanager
def start(job: str, kind: str, device: str = "cpu") -> Iterator[Processes]:
    environment = os.environ | ({} if "tugline" in kind else TUNED_FOR_PYTORCH)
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
            for rank in range(2 if kind in IN_PAIRS else 1)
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
        deadline = time.monotonic() + MOST_TUNING_SECONDS
        while len(contenders[0].turns) < TUNING_ROUNDS and time.monotonic() < deadline:
            take_turns(contenders, 1)
    return [each.settings for each in sorted(contenders, key=Contender.median_seconds)]


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return (
        f"{cpu.get('model name', 'unknown CPU')} (family {cpu.get('cpu family')}, model "
        f"{cpu.get('model')}, {torch.backends.cpu.get_cpu_capability()})"
    )
