"""Times an all-reduce between two processes beside Gloo's, in turns. `messages.py` runs it too."""

import operator
import os
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import tugline_hooks
from contest import cpu_name
from two_ranks import two_ranks

ROUNDS = 15
# A token's activations, a bucket of gradients and a large gradient: elements, and calls in a turn.
SIZES = {"3 KB": (768, 500), "4 MiB": (2**20, 30), "64 MiB": (2**24, 3)}
# The ranks of a stage spin while they wait, and the replicas' thread sleeps.
OURS = [
    (path, waiting) for path in ("shared memory", "TCP", "TLS") for waiting in ("spins", "sleeps")
]
POLICIES = (os.SCHED_OTHER, os.SCHED_BATCH)

Reduce = Callable[[torch.Tensor], object]


def join_ours(rank: int, path: str, waiting: str) -> Reduce:
    if path != "shared memory":
        os.environ["TUGLINE_HOST"] = f"host-{rank}"
    group = tugline_hooks.BareGroup(os.environ["TUGLINE_SECRET"], path == "TLS")
    addresses = [b"", b""]
    dist.all_gather_object(addresses, group.address())
    group.connect(rank, addresses, waiting == "spins")
    os.environ.pop("TUGLINE_HOST", None)
    return group.all_reduce


def serve(rank: int, folder: str, policy: int) -> None:
    """Each line of input names a contender and a size. Gloo comes after ours."""
    os.sched_setscheduler(0, policy, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)
    contenders: list[Reduce] = [*(join_ours(rank, *each) for each in OURS), dist.all_reduce]
    tensors = {size: torch.empty(elements) for size, (elements, _) in SIZES.items()}
    for line in sys.stdin:
        index, size = line.strip().split(maxsplit=1)
        reduce, tensor, calls = contenders[int(index)], tensors[size], SIZES[size][1]
        reduce(tensor.fill_(rank + 1))
        if not tensor.eq(3).all():
            raise SystemExit(f"contender {index} has a wrong sum of {size}")
        tensor.zero_()
        reduce(torch.zeros(1))
        start = time.perf_counter()
        for _ in range(calls):
            reduce(tensor)
        print((time.perf_counter() - start) / calls, flush=True)
    dist.destroy_process_group()


@contextmanager
def reducing(policy: int) -> Iterator[Callable[[int, str], float]]:
    """Gives the seconds of one call."""
    secret = {"TUGLINE_SECRET": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory() as folder,
        two_ranks(__file__, folder, policy, secret) as turn,
    ):
        yield lambda contender, size: max(turn(contender, size))


def main() -> None:
    print("measuring all-reduces", file=sys.stderr)
    table = Table(
        "size", "by", "µs", "Gloo's over it", "range", title=cpu_name(), caption=f"{ROUNDS} rounds"
    )
    with ExitStack() as stack:
        pairs = [stack.enter_context(reducing(policy)) for policy in POLICIES]
        contenders = [(pairs[0], index) for index in range(len(OURS))]
        contenders += [(pair, len(OURS)) for pair in pairs]
        for size in SIZES:
            # The first round only warms up.
            rounds = [[pair(index, size) for pair, index in contenders] for _ in range(1 + ROUNDS)]
            turns = list(zip(*rounds[1:], strict=True))
            gloo = min(turns[len(OURS) :], key=statistics.median)
            table.add_row(size, "Gloo", f"{statistics.median(gloo) * 1e6:,.0f}")
            for name, ours in zip(OURS, turns, strict=False):
                ratios = list(map(operator.truediv, gloo, ours))
                table.add_row(
                    "",
                    ", ".join(name),
                    f"{statistics.median(ours) * 1e6:,.1f}",
                    f"{statistics.median(ratios):.3g}",
                    f"{min(ratios):.3g}-{max(ratios):.3g}",
                )
    Console(width=110).print(table)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        serve(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
