"""The loop of a pipeline job: its steps, progress and checkpoints."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from torch import nn

from tugline._base.errors import CheckpointError, ConfigError
from tugline._capture.step import LossFn
from tugline._jobs.display import show_nodes
from tugline._jobs.entry import each_step, length_of
from tugline._jobs.metrics import Metrics
from tugline._jobs.progress import Progress
from tugline._jobs.resumption import DataPosition, scheduler_key
from tugline._jobs.sigterm import Sigterm, TerminatedError
from tugline._train.optimizers import Optimizers
from tugline._train.pipeline import Pipeline

# A batch, with its digest.
Item = tuple[Any, bytes]


@dataclass
class Training:
    """The keys of the dict that an entry returns."""

    model: nn.Module
    loss_fn: LossFn
    optimizer: Optimizers
    batches: Iterable[Any]
    # One, or a list of them.
    scheduler: Any = None
    # What the progress line counts, and how many of them a batch has; by default its rows.
    unit: str = "rows"
    count: Callable[[Any], int] | None = None
    # Called once the model holds the trained weights.
    finish: Callable[[], object] | None = None

    @property
    def schedulers(self) -> list[Any]:
        if isinstance(self.scheduler, list | tuple):
            return list(self.scheduler)
        return [] if self.scheduler is None else [self.scheduler]

    def __post_init__(self) -> None:
        for scheduler in self.schedulers:
            if not callable(getattr(scheduler, "step", None)):
                raise ConfigError(
                    f"the entry's scheduler is a {type(scheduler).__name__}, which has no step"
                )


class TrainingLoop:
    def __init__(
        self,
        pipe: Pipeline,
        training: Training,
        position: DataPosition | None,
        sigterm: Sigterm,
        console: Console,
        metrics: Metrics,
    ) -> None:
        """Only a job with checkpoints has a `position`."""
        self._pipe, self._training, self._position = pipe, training, position
        self._sigterm, self._console, self._metrics = sigterm, console, metrics
        self._loss = math.nan
        self._rate: float | None = None
        if position is not None:
            self._resume(position)

    def train(self, steps: int | None) -> dict[str, Any]:
        """Returns the report's metrics."""
        pipe, start = self._pipe, time.perf_counter()
        batches = each_step("batches", self._training.batches, steps)
        try:
            if self._position is None:
                self._run(((batch, b"") for batch in batches), steps)
            else:
                self._run(self._position.follow(batches, pipe.steps_done), steps)
        except Exception:
            # The same signal has ended a DataLoader's workers.
            if not self._sigterm.was_received:
                raise
        if pipe._manager is not None:
            pipe._manager.finish()
        if self._sigterm.was_received:
            raise TerminatedError(
                f"stopped by SIGTERM after step {pipe.steps_done}; run it again to go on"
            )
        return {
            "steps": pipe.steps_done,
            "seconds": time.perf_counter() - start,
            "loss": self._loss if math.isfinite(self._loss) else None,
            "unit": self._training.unit,
            "units_per_s": self._rate,
        }

    def _resume(self, position: DataPosition) -> None:
        manager, schedulers = self._pipe._manager, self._training.schedulers
        assert manager is not None
        manager.is_automatic = False
        manager.extra = lambda: position.extra(schedulers) | {"loss": self._loss}
        if position.checkpoint is None or position.saved is None:
            return
        try:
            message, position.checkpoint = manager.resume(position.checkpoint), None
        except BaseException:
            self._pipe._abandon()
            raise
        self._loss = position.saved["loss"]
        for index, scheduler in enumerate(schedulers):
            if not hasattr(scheduler, "load_state_dict"):
                raise CheckpointError(
                    "the entry's scheduler has no load_state_dict, so the job cannot resume"
                )
            saved = position.saved.get(scheduler_key(index), {})
            scheduler.load_state_dict(scheduler.state_dict() | saved)
        self._console.print(message, soft_wrap=True)

    def _run(self, batches: Iterator[Item], steps: int | None) -> None:
        pipe, training = self._pipe, self._training
        batches = self._until_sigterm(batches)
        if (first := next(batches, None)) is None:
            return
        # The first step captures the model, so it makes the plan and says nothing about speed.
        self._step(*first)
        if self._sigterm.was_received:
            return
        show_nodes(self._console, pipe._core.estimate(), pipe.nodes)
        timed_since, counted = time.perf_counter(), 0
        with Progress(self._console, steps or length_of(training.batches), training.unit) as bar:
            bar.update(pipe.steps_done, self._loss, None)
            for batch, digest in batches:
                self._step(batch, digest)
                counted += training.count(batch) if training.count else pipe._programs.latest_rows
                self._rate = counted / (time.perf_counter() - timed_since)
                bar.update(pipe.steps_done, self._loss, self._rate)

    def _until_sigterm(self, batches: Iterator[Item]) -> Iterator[Item]:
        while not self._sigterm.was_received:
            following = None
            with self._sigterm.abandoned_if_late():
                following = next(batches, None)
            if following is None or self._sigterm.was_received:
                return
            yield following

    def _step(self, batch: Any, digest: bytes) -> None:
        pipe, before = self._pipe, self._pipe.steps_done
        rate = pipe._optimizer.param_groups[0].get("lr")
        try:
            with self._sigterm.abandoned_if_late():
                self._loss = pipe.step(batch)
        finally:
            # A signal's handler may raise after the commit, and that step will be saved.
            if pipe.steps_done > before:
                self._count_step(digest)
        if pipe.steps_done == before:
            return
        figures = {"loss": self._loss, "lr": rate, "units_per_s": self._rate}
        self._metrics.record("train", pipe.steps_done, figures | pipe.metrics)
        # After SIGTERM, one save is all that there may be time for.
        if pipe._manager is not None and not self._sigterm.was_received:
            pipe._manager.after_step(is_skipped=pipe._skipped_in_a_row > 0)

    def _count_step(self, digest: bytes) -> None:
        if self._position is not None:
            self._position.count(digest)
        self._pipe._optimizer.mark_stepped()
        for scheduler in self._training.schedulers:
            scheduler.step()
