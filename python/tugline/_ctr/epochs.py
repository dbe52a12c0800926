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
from tugline._ctr.checkpoints import Checkpoints, Cursor, Saved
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
    """Trains all epochs, and advances `cursor`. The training rows must have been read."""

    def __init__(
        self,
        job: CtrJob,
        setup: Setup,
        trainer: core.Trainer,
        table: SparseTable,
        cursor: Cursor,
        dump: Dump | None,
        checkpoints: Checkpoints | None,
        sigterm: Sigterm,
    ) -> None:
        self._job, self._setup, self._trainer, self._table = job, setup, trainer, table
        self._cursor, self._dump = cursor, dump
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
        self._began = time.perf_counter() - cursor.seconds

    def run(self, saved: Saved | None, console: Console, metrics: Metrics) -> None:
        cursor, epochs = self._cursor, self._job.train.epochs
        tally = saved.tally if saved else None
        self._best = saved.checkpoint.tensors("best") if saved else {}
        set_shift(self._trainer, 0.0)
        with Progress(console, None if epochs == "auto" else epochs, "examples") as progress:
            while not self._is_finished():
                training, tally = self._train(tally, progress, metrics), None
                if validation := self._validate():
                    metrics.record(
                        "validation", cursor.steps, validation | {"epoch": cursor.epochs}
                    )
                self._end_epoch(training, validation)
        if epochs == "auto":
            if cursor.best_epoch != cursor.epochs:
                restore_state(self._best, self._trainer, self._setup.model, self._table)
            self._best, cursor.has_stopped = {}, True
        self._calibrate()
        cursor.seconds = time.perf_counter() - self._began
        self._save_checkpoint()
        best = f"; the best was epoch {cursor.best_epoch} of {cursor.epochs}" * (epochs == "auto")
        console.print(
            f"trained on {counted(cursor.examples, 'example')} in {cursor.seconds:.1f} s, "
            f"{cursor.examples / cursor.seconds:,.0f} a second{best}",
            soft_wrap=True,
        )

    def _is_finished(self) -> bool:
        if (epochs := self._job.train.epochs) == "auto":
            return has_converged(self._cursor.validation_losses, self._schedule.steps)
        return self._cursor.epochs >= epochs

    def _train(self, tally: Tensor | None, progress: Progress, metrics: Metrics) -> Figures:
        cursor, schedule, epochs = self._cursor, self._schedule, self._job.train.epochs

        def on_pass(result: core.PassResult) -> None:
            self._end_pass(result)
            so_far = result.scores
            done = cursor.examples + so_far.examples
            figures = {"epoch": cursor.epochs + 1, "examples": done, "loss": so_far.log_loss}
            figures |= {"auc": so_far.auc, "examples_per_s": done / cursor.seconds}
            metrics.record("train", cursor.steps, figures)
            text = f"epoch {cursor.epochs + 1}{'' if epochs == 'auto' else f'/{epochs}'}"
            text += f"  {done:,} examples  training loss {so_far.log_loss:.4f}"
            text += f"  {done / cursor.seconds:,.0f} examples/s"
            progress.show(cursor.epochs + min(1, cursor.steps_in_epoch / schedule.steps), text)

        self._set_rate()
        number = cursor.epochs_before + cursor.epochs
        scores = self._trainer.train(
            self._setup.rows.for_epoch(number),
            number,
            schedule.shuffle_window,
            schedule.stops,
            on_pass,
            cursor.steps_in_epoch,
            tally,
        )
        if scores.examples == 0:
            raise DataError("[data]: negative_keep_rate leaves no examples")
        cursor.epochs, cursor.steps_in_epoch = cursor.epochs + 1, 0
        cursor.examples += scores.examples
        if cursor.first_rows and (count := scores.examples - cursor.first_rows[0]) > 0:
            predicted = scores.examples * scores.predicted_rate - math.prod(cursor.first_rows)
            cursor.last_rows = count, predicted / count
        return figures_of(scores, self._setup.rows.reader)

    def _end_pass(self, result: core.PassResult) -> None:
        cursor = self._cursor
        self._sigterm.hold()
        if self._dump:
            self._dump.fields("train", result)
            self._dump.parameters(self._trainer, result.steps_done)
        cursor.steps_in_epoch += result.steps_done - cursor.steps
        cursor.steps, cursor.seconds = result.steps_done, time.perf_counter() - self._began
        if cursor.steps_in_epoch == self._schedule.frozen_at:
            cursor.first_rows = result.scores.examples, result.scores.predicted_rate
        if self._checkpoints and (
            cursor.steps % self._checkpoints.every == 0 or self._sigterm.was_received
        ):
            self._save_checkpoint()
            self._sigterm.hold()
        if cursor.steps_in_epoch in self._schedule.stops:
            self._set_rate()

    def _set_rate(self) -> None:
        schedule, step = self._schedule, self._cursor.steps_in_epoch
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
        cursor = self._cursor
        if validation and self._job.train.epochs == "auto":
            loss, earlier = validation["log_loss"], cursor.validation_losses
            cursor.validation_losses = [*earlier, loss]
            if earlier and loss >= min(earlier):
                return
            self._best = copy_state(self._trainer, self._setup.model, self._table)
        cursor.figures, cursor.validation, cursor.best_epoch = (training, validation, cursor.epochs)

    def _calibrate(self) -> None:
        """Skips unshuffled data, where the latest rows alone should set the predicted rate."""
        setup, cursor, rows = self._setup, self._cursor, self._setup.rows
        if not setup.inputs.choices.mixes:
            return
        unseen = UnseenRows(*cursor.last_rows) if cursor.last_rows and cursor.epochs == 1 else None
        if rows.held_out and cursor.validation:
            unseen = UnseenRows(rows.held_out, cursor.validation["predicted_rate"] or 0)
        shift = shift_for(self._trainer, rows.sample.examples(), self._bias, rows.rate, unseen)
        set_shift(self._trainer, shift * (shift_weight(rows.clicks) if setup.inputs.earlier else 1))
        cursor.validation = self._validate()

    def _save_checkpoint(self) -> None:
        if self._checkpoints is None:
            return
        self._sigterm.hold()
        self._cursor.dump = self._dump.flush() if self._dump else None
        self._checkpoints.save(self._cursor, self._trainer, self._table, self._best)
        self._sigterm.release()
