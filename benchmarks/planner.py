"""Times the layout that the planner chooses beside every other that two cores allow, in turns."""

import argparse
import sys
from contextlib import ExitStack

from rich.console import Console
from rich.table import Table

from contest import Contender, Settings, cpu_name, start, take_turns
from models import JOBS

SECONDS_PER_TURN = 0.4
# So many layouts are open at once, beside the planner's own.
HEAT_SIZE = 3
MESHES: list[Settings] = [
    {"stages": 1},
    {"stages": 2},
    {"stages": 1, "replicas": 2, "shard_weights": False},
    {"stages": 1, "replicas": 2, "shard_weights": True},
    {"tensor_parallel": 2},
]


def layouts_to_try(job: str, ranks: int | None) -> list[Settings]:
    """A number of micro-batches would change what batch norm computes, so it gets none."""
    meshes = MESHES[1:] if ranks else MESHES
    if any(True for _ in JOBS[job].model().buffers()):
        return meshes
    rows = len(JOBS[job].make_batch()[0])

    def counts(mesh: Settings) -> list[int]:
        if mesh.get("shard_weights"):
            return [2]
        return (
            [2, 4, 8, 16] if mesh.get("stages") == 2 else [2, 4] if "replicas" in mesh else [1, 2]
        )

    return [mesh | {"micro_batches": n} for mesh in meshes for n in counts(mesh) if n <= rows]


def measure(job: str, ranks: int | None, rounds: int, table: Table) -> None:
    def enter(stack: ExitStack, keywords: Settings) -> Contender:
        processes = stack.enter_context(start(job, "planned tugline"))
        return Contender(processes, keywords, SECONDS_PER_TURN)

    layouts, rows = layouts_to_try(job, ranks), []
    with ExitStack() as outer:
        chosen = enter(outer, {"ranks": ranks} if ranks else {})
        for first in range(0, len(layouts), HEAT_SIZE):
            with ExitStack() as stack:
                others = [enter(stack, each) for each in layouts[first : first + HEAT_SIZE]]
                chosen.turns.clear()
                take_turns([chosen, *others], rounds)
                rows += [(each, *each.speed_beside(chosen)) for each in others]
    given = f"ranks={ranks}" if ranks else "no keyword"
    table.add_row(job, f"{given}: {chosen.turns[-1].layout}", milliseconds(chosen), "1.00", "")
    for each, speed, spread in sorted(rows, key=lambda row: -float(row[1])):
        table.add_row("", each.turns[-1].layout, milliseconds(each), speed, spread)
    table.add_section()


def milliseconds(contender: Contender) -> str:
    return f"{contender.median_seconds() * 1e3:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [job for job in JOBS if job != "empty"]
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each layout")
    parser.add_argument("--ranks", type=int, choices=[2], help="give the planner this keyword")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(known):
        parser.error(f"no job {unknown.pop()!r}; there are {', '.join(known)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    table = Table(
        *("job", "layout", "ms a step", "speed", "range"),
        title=cpu_name(),
        caption=f"Medians of {arguments.rounds} rounds. Speed is a multiple of that of the "
        "planner's choice, which should lose no more than 10%.",
    )
    for job in arguments.jobs or known:
        print(f"measuring {job}", file=sys.stderr)
        measure(job, arguments.ranks, arguments.rounds, table)
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
