"""Runs a script as two ranks, which answer each line of their input with a time."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from contest import TUNED_FOR_PYTORCH


@contextmanager
def two_ranks(
    script: str, place: str, policy: int, variables: Mapping[str, str]
) -> Iterator[Callable[..., list[float]]]:
    """They meet at `place`. Gives a call that sends both its words, and returns their seconds."""
    with ExitStack() as stack:
        processes = [
            subprocess.Popen(
                [sys.executable, script, str(rank), place, str(policy)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | TUNED_FOR_PYTORCH | dict(variables),
                text=True,
            )
            for rank in range(2)
        ]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)

        def turn(*words: object) -> list[float]:
            for process in processes:
                print(*words, file=process.stdin, flush=True)
            return [float(process.stdout.readline()) for process in processes if process.stdout]

        yield turn
