"""Shows on standard error how far a slow capture has come.

The capturing thread writes the lines itself as it goes. A second thread would hide the model's own
draws from `refuse_python_randomness`, and could hold the stream's lock during a fork.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_REDRAWS = 0.1
_MAX_SECONDS_BETWEEN_LINES = 60.0
_CLEAR_LINE = "\r\x1b[K"
# Between its traces and after them, a capture decides how to cut the batch and the model.
_PLANNING = "planning"


class _Report:
    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._start = time.monotonic()
        self._process = os.getpid()
        self._columns = _terminal_columns()
        self._is_shown = False
        self.due = self._start + QUIET_SECONDS
        # What is being traced.
        self.subject = ""

    def show(self, activity: str) -> None:
        now = time.monotonic()
        seconds, self._is_shown = now - self._start, True
        line = f"tugline: capturing {self._reason} ({seconds:.0f} s): {activity}"
        if self._columns:
            # A line that wraps cannot be redrawn.
            self._write(_CLEAR_LINE + _shortened(line, self._columns - 1))
            self.due = now + _SECONDS_BETWEEN_REDRAWS
        else:
            self._write(line + "\n")
            self.due = now + min(seconds, _MAX_SECONDS_BETWEEN_LINES)

    def end(self, has_succeeded: bool) -> None:
        seconds = time.monotonic() - self._start
        clear = _CLEAR_LINE if self._columns and self._is_shown else ""
        if has_succeeded and seconds >= QUIET_SECONDS:
            self._write(f"{clear}tugline: captured {self._reason} in {seconds:.1f} s\n")
        elif self._is_shown:
            self._write(f"{clear}tugline: stopped capturing {self._reason} after {seconds:.1f} s\n")

    def _write(self, text: str) -> None:
        # The model's code may fork, and a closed stream must not fail the step.
        if os.getpid() == self._process and sys.stderr is not None:
            with suppress(OSError, ValueError):
                sys.stderr.write(text)
                sys.stderr.flush()


_report: ContextVar[_Report | None] = ContextVar("report", default=None)


@contextmanager
def reporting(reason: str) -> Iterator[None]:
    """Reports on the capture inside, once it has lasted for `QUIET_SECONDS`. `reason` follows the
    word "capturing", as "the first step" does. Within another report, this adds nothing.
    """
    if _report.get() is not None or os.environ.get("TUGLINE_LOG", "").lower() == "off":
        yield
        return
    report, has_succeeded = _Report(reason), False
    token = _report.set(report)
    try:
        yield
        has_succeeded = True
    finally:
        _report.reset(token)
        report.end(has_succeeded)


@contextmanager
def tracing(subject: str) -> Iterator[None]:
    """Names what the ops inside belong to, such as "a micro-batch"."""
    if (report := _report.get()) is None:
        yield
        return
    report.subject = subject
    yield
    if time.monotonic() >= report.due:
        report.show(_PLANNING)


def advance(is_backward: bool, module: str) -> None:
    """Call this for each op."""
    if (report := _report.get()) is not None and time.monotonic() >= report.due:
        activity = f"{'backward' if is_backward else 'forward'} pass of {report.subject}"
        report.show(f"{activity}, in {module}" if module else activity)


def _terminal_columns() -> int:
    """Returns 0 unless a line can be redrawn. Whoever has replaced the stream, as a notebook or a
    progress bar does, expects whole lines.
    """
    stream = sys.__stderr__
    if stream is None or stream is not sys.stderr or os.environ.get("TERM") == "dumb":
        return 0
    try:
        return os.get_terminal_size(stream.fileno()).columns or 80
    except (OSError, ValueError):
        return 0


def _shortened(line: str, width: int) -> str:
    """Drops the middle, because the end says where the capture is."""
    if len(line) <= width:
        return line
    kept = max(width - 3, 0)
    return (line[: kept * 2 // 3] + "..." + line[len(line) - (kept - kept * 2 // 3) :])[:width]
