"""Times a training step of tugline beside PyTorch's ways to use the same two cores, in turns."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
from rich.console import Console
from rich.table import Table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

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

PEER = "torch pipelining ({schedule}, cut {cut})"
# Its name, its kind and its settings.
Entry = tuple[str, str, Settings]


def peak_operations_a_second() -> float:
    """The best rate at which two threads multiply large matrices, by MKL or by oneDNN."""
    torch.set_num_threads(2)
    size = 2048
    a, b = torch.randn(size, size), torch.randn(size, size)
    ways: list[Callable[[], object]] = [lambda: a @ b]
    if torch.backends.mkldnn.is_available():
        blocked = a.to_mkldnn(), b.to_mkldnn()
        ways.append(lambda: torch.nn.functional.linear(*blocked))
    best = float("inf")
    for way in ways * 8:
        began = time.perf_counter()
        way()
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


def operations_in_a_step(job: str) -> int:
    """Returns the FLOPs of a step's matmuls and convolutions."""
    micro_batches = JOBS[job].micro_batches
    x, y = (tensor.chunk(micro_batches)[0] for tensor in JOBS[job].make_batch())
    model = JOBS[job].model()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        JOBS[job].loss(model(x), y).backward()
    return micro_batches * int(counter.get_total_flops())


def run_heat(job: str, entries: list[Entry], rounds: int) -> list[Contender]:
    with ExitStack() as stack:
        started = [(stack.enter_context(start(job, kind)), given) for _, kind, given in entries]
        contenders = [Contender(*each, SECONDS_PER_TURN) for each in started]
        # A batch norm sees other statistics in other micro-batches.
        alike = [
            contender
            for contender, (_, kind, given) in zip(contenders, entries, strict=True)
            if kind != "ddp" and given.get("micro_batches") != 1
        ]
        check_losses(job, alike, tolerance=1e-2)
        take_turns(contenders, rounds)
    return contenders


def measure(job: str, rounds: int, is_brief: bool, peak: float, table: Table) -> None:
    limit_seconds = operations_in_a_step(job) / peak

    def add_row(name: str, contender: Contender, peer: Contender) -> None:
        table.add_row(
            job if contender is peer else "",
            name.format(**contender.settings),
            f"{contender.median_seconds() * 1e3:.1f}",
            *contender.speed_beside(peer),
            f"{limit_seconds / contender.median_seconds():.0%}",
            f"{contender.first_step_seconds:.1f}",
            " + ".join(f"{peak:.0f}" for peak in contender.turns[-1].peaks),
        )

    # Noise can mislead the tuning, so the peer's two best layouts both take part.
    entries: list[Entry] = [(PEER, "peer", each) for each in peer_layouts_fastest_first(job)[:2]]
    entries += [("tugline, {numerics}", "tugline", {"numerics": n}) for n in ("fast", "exact")]
    entries += [("whole batch at once", "plain", {"micro_batches": 1, "threads": 2})]
    contenders = run_heat(job, entries, rounds)
    peer = min(contenders[:2], key=Contender.median_seconds)
    add_row(PEER, peer, peer)
    for (name, _, _), contender in zip(entries[2:], contenders[2:], strict=True):
        add_row(name, contender, peer)

    if not is_brief:
        # In a heat of their own, because the largest job would not fit in memory so often.
        entries = [
            (PEER, "peer", peer.settings),
            ("plain loop", "plain", {"micro_batches": JOBS[job].micro_batches, "threads": 2}),
            ("DistributedDataParallel", "ddp", {}),
            (
                "torch.compile, whole batch",
                "plain",
                {"micro_batches": 1, "threads": 2, "compiles": True},
            ),
        ]
        contenders = run_heat(job, entries, rounds)
        for (name, _, _), contender in zip(entries[1:], contenders[1:], strict=True):
            add_row(name, contender, contenders[0])
    table.add_section()


def measure_defaults(job: str, rounds: int, table: Table) -> None:
    """Adds tugline with no keyword, beside the best thing that a user could do instead."""
    whole = {"micro_batches": 1, "threads": 2}
    entries: list[Entry] = [
        ("tugline", "planned tugline", {}),
        ("whole batch at once", "plain", whole),
        ("torch.compile", "plain", whole | {"compiles": True}),
        ("DistributedDataParallel", "ddp", {}),
    ]
    ours, *others = run_heat(job, entries, rounds)
    check_losses(job, [ours, *others[:2]], tolerance=1e-2)
    best = min(others, key=Contender.median_seconds)
    table.add_row(
        job,
        ours.turns[-1].layout,
        *(f"{each.median_seconds() * 1e3:.1f}" for each in (ours, *others)),
        *ours.speed_beside(best),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default all")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument(
        "--brief",
        action="store_true",
        help="leave out the plain loop, DDP, torch.compile and no keyword",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"no job {unknown.pop()!r}; there are {', '.join(JOBS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    peak = peak_operations_a_second()
    table = Table(
        *("job", "on two cores", "ms a step", "speed", "range", "of peak", "first step, s"),
        "peak MiB by process",
        title=f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}",
        caption=f"Medians of {arguments.rounds} rounds. Speed is a multiple of torch pipelining's. "
        f"The peak is {peak / 1e9:.0f} GFLOP/s.",
    )
    defaults = Table(
        *("job", "tugline's choice", "tugline", "whole batch", "torch.compile", "DDP"),
        *("speed", "range"),
        title="With no keyword, in ms a step",
        caption="Speed is a multiple of the best of the other three.",
    )
    for job in arguments.jobs or JOBS:
        print(f"measuring {job}", file=sys.stderr)
        measure(job, arguments.rounds, arguments.brief, peak, table)
        if job != "empty" and not arguments.brief:
            measure_defaults(job, arguments.rounds, defaults)
    Console(width=140).print(table)
    if defaults.rows:
        Console(width=140).print(defaults)


if __name__ == "__main__":
    main()
