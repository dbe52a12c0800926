"""A progress bar or, off a terminal, plain lines. Both say how long the rest will take."""

import time
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 3.0


class Progress:
    def __init__(
        self, console: Console, steps: int | None, unit: str, is_brief: bool = False
    ) -> None:
        """With `is_brief`, work that finishes quickly prints no line."""
        self._console = console
        self._steps = steps
        self._unit = unit
        self._is_brief = is_brief
        self._last_line = time.monotonic() if is_brief else -_SECONDS_BETWEEN_LINES
        # When it was first shown, and how far the work was then.
        self._first: tuple[float, float] | None = None
        self._unprinted = ""
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=4,
            transient=is_brief,
        )
        self._task = self._bar.add_task("", total=steps)

    def update(self, step: int, loss: float | None, rate: float | None) -> None:
        text = f"step {step}{f'/{self._steps}' if self._steps else ''}"
        text += "" if loss is None else f"  loss {loss:.4f}"
        text += f"  {rate:,.0f} {self._unit}/s" if rate else ""
        self.show(step, text)

    def show(self, completed: float, text: str) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, completed=completed, description=text)
            return
        self._unprinted = text + self._time_left(completed)
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._print_line()

    def _time_left(self, completed: float) -> str:
        began, before = self._first = self._first or (time.monotonic(), completed)
        if self._steps is None or not before < completed < self._steps:
            return ""
        seconds = (time.monotonic() - began) * (self._steps - completed) / (completed - before)
        return f"  {timedelta(seconds=round(min(seconds, 1e9)))} left"

    def _print_line(self) -> None:
        self._console.print(self._unprinted, soft_wrap=True)
        self._last_line, self._unprinted = time.monotonic(), ""

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        elif self._unprinted and not self._is_brief:
            self._print_line()
