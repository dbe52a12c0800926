"""Times the slowest of two stages under the automatic split and under the best single cut."""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import tugline
import tugline_hooks
from contest import cpu_name
from cut_models import CASES, Batch, Case
from tugline._capture.batching.cutting import CapturedStep, capture_step

MICRO_BATCHES = 8
PROFILED_STEPS = 2

# A message of messages/*.proto.
Message = dict[str, Any]


@dataclass
class Trial:
    """A model's pipelines. They share one capture, and so agree on its positions."""

    case: Case
    numerics: Literal["fast", "exact"]

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        self.model = self.case.model().train()
        self.batch: Batch = self.case.batch(MICRO_BATCHES)
        self.trained = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.captured: CapturedStep | None = None

    def open(self, stages: int, cut: int | None = None) -> tugline.Pipeline:
        """After one step. `split` takes only modules, so one is said to begin at `cut`."""
        module = next(self.model.named_children())[0]

        def capture_once(*arguments: Any) -> CapturedStep:
            self.captured = self.captured or capture_step(*arguments)
            (part,) = self.captured.parts
            calls = [{"module": module, "position": cut or 0}]
            part = replace(part, program=part.program | {"calls": calls})
            return replace(self.captured, parts=[part])

        pipe = tugline.Pipeline(
            self.model,
            self.case.loss,
            torch.optim.AdamW(self.trained.values(), lr=1e-5),
            stages=stages,
            micro_batches=MICRO_BATCHES,
            split="auto" if cut is None else [module],
            schedule="1f1b",
            numerics=self.numerics,
            threads=1,
        )
        with mock.patch("tugline._train.programs.capture_step", capture_once):
            pipe.step(self.batch)
        return pipe

    def plan(self, stages: int) -> list[Message]:
        assert self.captured
        options = {"ranks": stages, "schedule": "ONE_F_ONE_B", "micro_batches": MICRO_BATCHES}
        options["fast"] = self.numerics == "fast"
        return tugline_hooks.rank_programs(options, self.captured.parts[0].program)


def ops_of(part: Message) -> list[Message]:
    return [op for body in part["bodies"] for op in body["ops"]]


def variables_in(values: list[Message]) -> Iterator[int]:
    for value in values:
        if "variable" in value:
            yield value["variable"]
        yield from variables_in(value.get("list", {}).get("items", []))


def time_ops(trial: Trial) -> tuple[list[float], dict[str, float]]:
    """On one stage, the CPU seconds a step of each op, and of each parameter's update."""
    with trial.open(1) as pipe:
        steps = [
            tugline_hooks.time_ops(lambda: pipe.step(trial.batch)) for _ in range(PROFILED_STEPS)
        ]
    names = np.array([name for name, _ in steps[0] if name != "aten::item"])
    times = np.array([[s for name, s in step if name != "aten::item"] for step in steps])
    # A step zeroes each gradient, runs the micro-batches, and updates each parameter.
    count, ops = len(trial.trained), len(ops_of(trial.plan(1)[0]))
    passes = slice(-count - MICRO_BATCHES * ops, -count)
    if (names[passes].reshape(-1, ops) != names[passes][:ops]).any():
        raise RuntimeError("the timed ops are not those of the program")
    micro_batches = times[:, passes].reshape(-1, ops)
    updates = (times[:, names == "tugline::zero_gradient_"] + times[:, -count:]).min(0)
    by_name = dict(zip(trial.trained, updates, strict=True))
    return list(MICRO_BATCHES * np.median(micro_batches, 0)), by_name


def copy_seconds_a_byte() -> float:
    source, target = torch.ones(2**24), torch.ones(2**24)
    began = time.thread_time()
    for _ in range(4):
        target.copy_(source)
    return (time.thread_time() - began) / (4 * source.nbytes)


def slowest_stages(
    part: Message, seconds: list[float], updates: dict[str, float], is_fast: bool
) -> list[float]:
    """For a cut before each position: the measured times of a stage's ops and of its sends."""
    ops, variables = ops_of(part), part["variables"]
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for op in ops:
        for index in variables_in(op["arguments"]):
            readers[index].append(op["position"])
    first_use = {variables[index]["name"]: min(positions) for index, positions in readers.items()}

    cuts = np.arange(max(op["position"] for op in ops) + 2)
    stages = np.zeros((2, len(cuts)))

    def charge(position: int, amount: Any) -> None:
        stages[(position >= cuts).astype(int), cuts] += amount

    for name, amount in updates.items():
        charge(first_use[name], amount)
    a_byte = MICRO_BATCHES * copy_seconds_a_byte()
    for op, amount in zip(ops, seconds, strict=True):
        position = op["position"]
        # Only "fast" sums a gradient anywhere but where its parameter is.
        for written in (variables[index] for index in op["writes"]):
            if written["kind"] == "GRADIENT" and not is_fast:
                position = first_use[variables[written["parameter"]]["name"]]
        charge(position, amount)
        for index in variables_in(op["results"]):
            ends, made = [position, *readers[index]], variables[index]
            size = np.prod(made["sizes"]) * getattr(torch, made["dtype"]).itemsize
            charge(position, size * a_byte * ((min(ends) < cuts) & (cuts <= max(ends))))
    return list(stages.max(0))


def step_seconds(pipe: tugline.Pipeline, batch: Batch) -> float:
    """The CPU time of the busier process in one step."""
    # As clock_getcpuclockid makes them.
    clocks = [~node.pid << 3 | 2 for node in pipe.nodes]
    before = [time.clock_gettime(clock) for clock in clocks]
    pipe.step(batch)
    return max(time.clock_gettime(c) - began for c, began in zip(clocks, before, strict=True))


def measure(trial: Trial, rounds: int) -> list[str]:
    seconds, updates = time_ops(trial)
    slowest = slowest_stages(trial.plan(1)[0], seconds, updates, trial.numerics == "fast")
    best = int(np.argmin(slowest))
    automatic = min(op["position"] for op in ops_of(trial.plan(2)[1]))
    with ExitStack() as stack:
        pipes = [stack.enter_context(trial.open(2, cut)) for cut in (None, best)]
        turns = [[step_seconds(pipe, trial.batch) for pipe in pipes] for _ in range(rounds)]
    return [
        f"{automatic}, {best} of {len(slowest) - 1}",
        f"{slowest[automatic] / slowest[best]:.2f}",
        *(f"{median * 1e3:.0f}" for median in np.median(turns, 0)),
        f"{statistics.median(ours / theirs for ours, theirs in turns):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument("--numerics", choices=["fast", "exact"], default="fast")
    parser.add_argument("--rounds", type=int, default=5, help="steps of each two-stage pipeline")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(CASES):
        parser.error(f"no model {unknown.pop()!r}; there are {', '.join(CASES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    torch.set_num_threads(1)
    table = Table(
        *("model", "cuts: automatic, best", "ratio by ops", "automatic, ms", "best, ms", "ratio"),
        title=f"{cpu_name()}, torch {torch.__version__}, {arguments.numerics} numerics",
        caption=f"The slowest stage's CPU time in a step of {MICRO_BATCHES} micro-batches.",
    )
    for name in arguments.models or CASES:
        row = measure(Trial(CASES[name], arguments.numerics), arguments.rounds)
        print(name, *row, sep="  ", file=sys.stderr)
        table.add_row(name, *row)
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
