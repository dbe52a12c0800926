"""Times what a periodic checkpoint costs training, beside one copy of the state, and a recovery."""

import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import tugline
from contest import cpu_name
from models import JOBS, Job, vectors

ROUNDS, EVERY = 7, 4

MEASURED = {
    "gpt-mini": JOBS["gpt-mini"],
    "wide": replace(
        JOBS["mlp"],
        layers=lambda: [nn.Linear(2048, 2048) for _ in range(8)],
        make_batch=partial(vectors, 128, 2048),
        optimizer=torch.optim.AdamW,
        micro_batches=4,
    ),
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(job: Job, folder: str) -> list[str]:
    model, batch = job.model(), job.make_batch()
    optimizer = job.optimizer(model.parameters())
    # Adam has two moments for each weight.
    state = [weight.detach().clone() for weight in model.parameters() for _ in range(3)]
    recovery = tugline.Recovery(folder, every=EVERY, restarts=ROUNDS)
    with tugline.Pipeline(
        model,
        lambda model, micro_batch: job.loss(model(micro_batch[0]), micro_batch[1]),
        optimizer,
        stages=2,
        micro_batches=job.micro_batches,
        recovery=recovery,
    ) as pipe:
        # What `step` does last is done here, so that it can be timed apart.
        manager = pipe._manager
        assert manager is not None
        manager.is_automatic = False

        def steps(count: int) -> float:
            return seconds(lambda: [pipe.step(batch) for _ in range(count)])

        steps(EVERY)
        stalls, copies, slowdowns, recoveries = [], [], [], []
        for _ in range(ROUNDS):
            copies.append(seconds(lambda: [tensor.clone() for tensor in state]))
            stalls.append(seconds(manager.after_step))
            beside_the_writer = steps(EVERY) + seconds(manager.wait)
            slowdowns.append(beside_the_writer - steps(EVERY))
        for _ in range(ROUNDS):
            manager.save_now()
            os.kill(pipe.nodes[1].pid, signal.SIGKILL)
            recoveries.append(steps(1) - steps(1))
    ratio = statistics.median(stall / copy for stall, copy in zip(stalls, copies, strict=True))
    times = [f"{1000 * statistics.median(each):.0f}" for each in (stalls, copies, slowdowns)]
    megabytes = f"{sum(tensor.nbytes for tensor in state) / 1e6:.0f}"
    first = f"{1000 * stalls[0]:.0f}"
    return [
        megabytes,
        times[0],
        first,
        times[1],
        f"{ratio:.2f}",
        times[2],
        f"{max(recoveries):.1f}",
    ]


def main() -> None:
    torch.set_num_threads(1)
    headings = (
        "state, MB",
        "stall, ms",
        "the first",
        "one copy, ms",
        "ratio",
        "later steps lose, ms",
    )
    table = Table("", *headings, "slowest recovery, s", title=cpu_name())
    for name, job in MEASURED.items():
        with tempfile.TemporaryDirectory() as folder:
            table.add_row(name, *measure(job, folder))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
