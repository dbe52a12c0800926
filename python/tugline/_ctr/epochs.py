"""The training loop of a click-through job: epochs, validation and checkpoints."""

import math
import time

import torch
from rich.console import Console
from torch import Tensor

from tugline._base.errors import DataError
from tugline._base.native import core
from tugline._ctr.best_state import copy_state, restore_state
from tugline._ctr.calibration import (
    UnseenRows,
    memorization_bias,
    set_shift,
    shift_for,
    shift_weight,
)
from tugline._ctr.capture import LOSS_SCALE, hyperparameters
from tugline._ctr.checkpoints import Checkpoints, Position, Saved
from tugline._ctr.dump import Dump
from tugline._ctr.figures import Figures, counted, figures_of
from tugline._ctr.schedule import has_converged, schedule_of
from tugline._ctr.setup import Setup
from tugline._ctr.state import Tensors
from tugline._jobs.files.jobs import CtrJob
from tugline._jobs.metrics import Metrics
from tugline._jobs.progress import Progress
from tugline._jobs.sigterm import Sigterm
from tugline._sparse.table import SparseTable

_DENSE_RATE = 0.005
# Adam moves a weight by about its learning rate in a step, and a linear model's must move far.
_LINEAR_RATE = 0.05


class Epochs:
    """Trains all epochs, and advances `position`. The training rows must have been read."""

    def __init__(
        self,
        job: CtrJob,
        setup: Setup,
        trainer: core.Trainer,
        table: SparseTable,
        position: Position,
        dump: Dump | None,
        checkpoints: Checkpoints | None,
        sigterm: Sigterm,
    ) -> None:
        self._job, self._setup, self._trainer, self._table = job, setup, trainer, table
        self._position, self._dump = position, dump
        self._checkpoints, self._sigterm = checkpoints, sigterm
        self._rate = job.train.lr or (_LINEAR_RATE if job.model.type == "lr" else _DENSE_RATE)
        self._bias = memorization_bias(setup.rows.singleton_rates.values())
        self._schedule = schedule_of(
            setup.rows.per_epoch,
            setup.inputs.choices.batch_size * len(setup.layout.worker_ranks),
            job.train.shuffle_window,
            setup.inputs.choices.mixes,
            freezes=self._bias > 0 and not setup.rows.held_out,
        )
        self._best: Tensors = {}
        self._began = time.perf_counter() - position.seconds

    def run(self, saved: Saved | None, console: Console, metrics: Metrics) -> None:
        position, epochs = self._position, self._job.train.epochs
        tally = saved.tally if saved else None
        self._best = saved.checkpoint.tensors("best") if saved else {}
        set_shift(self._trainer, 0.0)
        with Progress(console, None if epochs == "auto" else epochs, "examples") as progress:
            while not self._is_finished():
                training, tally = self._train(tally, progress, metrics), None
                if validation := self._validate():
                    metrics.record(
                        "validation", position.steps, validation | {"epoch": position.epochs}
                    )
                self._end_epoch(training, validation)
        if epochs == "auto":
            if position.best_epoch != position.epochs:
                restore_state(self._best, self._trainer, self._setup.model, self._table)
            self._best, position.has_stopped = {}, True
        self._calibrate()
        position.seconds = time.perf_counter() - self._began
        self._save_checkpoint()
        best = f"; the best was epoch {position.best_epoch} of {position.epochs}" * (
            epochs == "auto"
        )
        console.print(
            f"trained on {counted(position.examples, 'example')} in {position.seconds:.1f} s, "
            f"{position.examples / position.seconds:,.0f} a second{best}",
            soft_wrap=True,
        )

    def _is_finished(self) -> bool:
        if (epochs := self._job.train.epochs) == "auto":
            return has_converged(self._position.validation_losses, self._schedule.steps)
        return self._position.epochs >= epochs

    def _train(self, tally: Tensor | None, progress: Progress, metrics: Metrics) -> Figures:
        position, schedule, epochs = self._position, self._schedule, self._job.train.epochs

        def on_pass(result: core.PassResult) -> None:
            self._end_pass(result)
            so_far = result.scores
            done = position.examples + so_far.examples
            figures = {"epoch": position.epochs + 1, "examples": done, "loss": so_far.log_loss}
            figures |= {"auc": so_far.auc, "examples_per_s": done / position.seconds}
            metrics.record("train", position.steps, figures)
            text = f"epoch {position.epochs + 1}{'' if epochs == 'auto' else f'/{epochs}'}"
            text += f"  {done:,} examples  training loss {so_far.log_loss:.4f}"
            text += f"  {done / position.seconds:,.0f} examples/s"
            progress.show(position.epochs + min(1, position.steps_in_epoch / schedule.steps), text)

        self._set_rate()
        number = position.epochs_before + position.epochs
        scores = self._trainer.train(
            self._setup.rows.for_epoch(number),
            number,
            schedule.shuffle_window,
            schedule.stops,
            on_pass,
            position.steps_in_epoch,
            tally,
        )
        if scores.examples == 0:
            raise DataError("[data]: negative_keep_rate leaves no examples")
        position.epochs, position.steps_in_epoch = position.epochs + 1, 0
        position.examples += scores.examples
        if position.first_rows and (count := scores.examples - position.first_rows[0]) > 0:
            predicted = scores.examples * scores.predicted_rate - math.prod(position.first_rows)
            position.last_rows = count, predicted / count
        return figures_of(scores, self._setup.rows.reader)

    def _end_pass(self, result: core.PassResult) -> None:
        position = self._position
        self._sigterm.hold()
        if self._dump:
            self._dump.fields("train", result)
            self._dump.parameters(self._trainer, result.steps_done)
        position.steps_in_epoch += result.steps_done - position.steps
        position.steps, position.seconds = result.steps_done, time.perf_counter() - self._began
        if position.steps_in_epoch == self._schedule.frozen_at:
            position.first_rows = result.scores.examples, result.scores.predicted_rate
        if self._checkpoints and (
            position.steps % self._checkpoints.every == 0 or self._sigterm.was_received
        ):
            self._save_checkpoint()
            self._sigterm.hold()
        if position.steps_in_epoch in self._schedule.stops:
            self._set_rate()

    def _set_rate(self) -> None:
        schedule, step = self._schedule, self._position.steps_in_epoch
        rate, scale = self._rate * schedule.rate_factor(step), schedule.loss_scale(step)
        self._trainer.store(
            [core.HYPERPARAMETERS, LOSS_SCALE], [hyperparameters(rate), torch.tensor([scale])]
        )

    def _validate(self) -> Figures | None:
        if (source := self._setup.rows.for_validation()) is None:
            return None
        scores = self._trainer.predict(source, lambda _: None)
        if not math.isfinite(scores.log_loss):
            raise DataError("[data]: validation has no examples, or none with any weight")
        return figures_of(scores)

    def _end_epoch(self, training: Figures, validation: Figures | None) -> None:
        position = self._position
        if validation and self._job.train.epochs == "auto":
            loss, earlier = validation["log_loss"], position.validation_losses
            position.validation_losses = [*earlier, loss]
            if earlier and loss >= min(earlier):
                return
            self._best = copy_state(self._trainer, self._setup.model, self._table)
        position.figures, position.validation, position.best_epoch = (
            training,
            validation,
            position.epochs,
        )

    def _calibrate(self) -> None:
        """Skips unshuffled data, where the latest rows alone should set the predicted rate."""
        setup, position, rows = self._setup, self._position, self._setup.rows
        if not setup.inputs.choices.mixes:
            return
        unseen = (
            UnseenRows(*position.last_rows) if position.last_rows and position.epochs == 1 else None
        )
        if rows.held_out and position.validation:
            unseen = UnseenRows(rows.held_out, position.validation["predicted_rate"] or 0)
        shift = shift_for(self._trainer, rows.sample.examples(), self._bias, rows.rate, unseen)
        set_shift(self._trainer, shift * (shift_weight(rows.clicks) if setup.inputs.earlier else 1))
        position.validation = self._validate()

    def _save_checkpoint(self) -> None:
        if self._checkpoints is None:
            return
        self._sigterm.hold()
        self._position.dump = self._dump.flush() if self._dump else None
        self._checkpoints.save(self._position, self._trainer, self._table, self._best)
        self._sigterm.release()
