"""Runs each trial in a forked child with a time limit, so that none can harm the next."""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, wait

from architectures_catalog import Architecture
from architectures_trial import Outcome, Result, trial


class _Child:
    def __init__(self, architecture: Architecture, limit_s: float) -> None:
        context = multiprocessing.get_context("fork")
        self.reader, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=_report, args=(architecture, writer))
        self._process.start()
        writer.close()
        self._result = Result(architecture.name, Outcome.CRASHES)
        self._limit_s = limit_s
        self.deadline = time.monotonic() + limit_s

    def result(self) -> Result | None:
        """Reads what the child has sent, and returns None while it still runs."""
        try:
            while self.reader.poll():
                self._result = self.reader.recv()
        except EOFError:
            self._process.join(max(self.deadline - time.monotonic(), 0))
        else:
            if time.monotonic() < self.deadline:
                return None
        status = self._process.exitcode
        self.stop()
        if status == 0:
            return self._result
        detail = f"no end in {self._limit_s:g} s" if status is None else f"exit status {status}"
        is_plain = self._result.outcome == Outcome.NOT_PLAIN
        outcome = Outcome.NOT_PLAIN if is_plain else Outcome.CRASHES
        return replace(self._result, outcome=outcome, detail=detail)

    def stop(self) -> None:
        # Nodes end by themselves when the process that started them does.
        self._process.kill()
        self._process.join()
        self.reader.close()


def _report(architecture: Architecture, writer: "Connection[Result, Result]") -> None:
    for result in trial(architecture):
        # These four are the user and system times of this process and of its nodes.
        writer.send(replace(result, cpu_seconds=round(sum(os.times()[:4]), 2)))


def results(
    architectures: Iterable[Architecture], workers: int, limit_s: float
) -> Iterator[Result]:
    """Yields each result as it arrives."""
    waiting = deque(architectures)
    running: list[_Child] = []
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                running.append(_Child(waiting.popleft(), limit_s))
            deadline = min(child.deadline for child in running)
            wait([child.reader for child in running], max(deadline - time.monotonic(), 0))
            for child in list(running):
                if result := child.result():
                    running.remove(child)
                    yield result
    finally:
        for child in running:
            child.stop()
