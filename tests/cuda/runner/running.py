"""Runs one part within its limit, and judges it."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

from runner.parts import Part

SKIPPED = 77
SECONDS_TO_STOP = 15

Verdict = Literal["PASSED", "FAILED", "SKIPPED"]


@dataclass(frozen=True)
class Result:
    part: Part
    verdict: Verdict
    cause: str
    seconds: float
    output: str


def run(part: Part, root: Path, log: Path) -> Result:
    """The output goes to the end of `log`, and to ours, as it comes."""
    start = time.monotonic()
    heading = f"== {part.name}: {part.about}"
    print(heading, flush=True)
    # A file and not a pipe, which a stray grandchild could hold open.
    with log.open("a") as sink, log.open(errors="replace") as source:
        print(heading, file=sink, flush=True)
        beginning = source.seek(0, os.SEEK_END)
        try:
            process = subprocess.Popen(
                part.command,
                cwd=root,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        except OSError as error:
            return Result(part, "FAILED", f"it does not start: {error}", 0, "")
        try:
            status = _follow(process, source, part.seconds)
            if status is None:
                # pytest then still prints the failures that it has seen.
                os.killpg(process.pid, signal.SIGINT)
                _follow(process, source, min(SECONDS_TO_STOP, part.seconds))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        source.seek(beginning)
        output = source.read()
    return Result(part, *_judge(part, status, output), time.monotonic() - start, output)


def _follow(process: subprocess.Popen[bytes], source: TextIO, seconds: float) -> int | None:
    deadline = time.monotonic() + seconds
    while process.returncode is None and time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
        sys.stdout.write(source.read())
        sys.stdout.flush()
    return process.returncode


def _judge(part: Part, status: int | None, output: str) -> tuple[Verdict, str]:
    if status is None:
        return "FAILED", f"stopped at its limit of {part.seconds:g} s"
    if status == SKIPPED:
        return "SKIPPED", "no GPU"
    if status < 0:
        return "FAILED", f"ended by signal {-status} ({signal.strsignal(-status)})"
    totals = re.findall(r"^=+ (.*) in [\d.]+s\b.* =+$", output, re.MULTILINE)
    if status != 0:
        return "FAILED", totals[-1] if totals else f"exit code {status}"
    if not re.search(part.evidence, output, re.MULTILINE):
        return "SKIPPED", totals[-1] if totals else "every case was skipped"
    if totals:
        return "PASSED", totals[-1]
    return "PASSED", "some cases were skipped" if "SKIPPED" in output else ""
