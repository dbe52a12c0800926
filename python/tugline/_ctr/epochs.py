"""The training loop of a click-through job: epochs, validation and checkpoints."""

import math
import time

import torch
from rich.console import Console
from torch import Tensor

from tugline._base.errors import DataError
from tugline._base.native import core
from tugline._ctr.best_state import copy_state, restore_state
from tugline._ctr.calibration import UnseenRows, memory_bias, set_shift, shift_for, trust_in
from tugline._ctr.capture import LOSS_SCALE, hyperparameters
from tugline._ctr.checkpoints import Checkpoints, Place, Saved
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
# Adam moves a weight by about its rate in a step, and a linear model's have far to go.
_LINEAR_RATE = 0.05


class Epochs:
    """The training rows must all be read. It moves `place` along."""

    def __init__(
        self,
        job: CtrJob,
        setup: Setup,
        trainer: core.Trainer,
        table: SparseTable,
        place: Place,
        dump: Dump | None,
        checkpoints: Checkpoints | None,
        sigterm: Sigterm,
    ) -> None:
        self._job, self._setup, self._trainer, self._table = job, setup, trainer, table
        self._place, self._dump = place, dump
        self._checkpoints, self._sigterm = checkpoints, sigterm
        self._rate = job.train.lr or (_LINEAR_RATE if job.model.type == "lr" else _DENSE_RATE)
        self._bias = memory_bias(setup.rows.shares_met_once.values())
        self._schedule = schedule_of(
            setup.rows.per_epoch,
            setup.batch_size * len(setup.layout.worker_ranks),
            job.train.shuffle_window,
            setup.inputs.choices.mixes,
            settles=self._bias > 0 and not setup.rows.held_out,
        )
        self._best: Tensors = {}
        self._began = time.perf_counter() - place.seconds

    def run(self, saved: Saved | None, console: Console, metrics: Metrics) -> None:
        place, epochs = self._place, self._job.train.epochs
        tally = saved.tally if saved else None
        self._best = saved.checkpoint.tensors("best") if saved else {}
        set_shift(self._trainer, 0.0)
        with Progress(console, None if epochs == "auto" else epochs, "examples") as progress:
            while not self._is_over():
                training, tally = self._train(tally, progress, metrics), None
                if validation := self._validate():
                    metrics.record("validation", place.steps, validation | {"epoch": place.epochs})
                self._end_epoch(training, validation)
        if epochs == "auto":
            if place.best_epoch != place.epochs:
                restore_state(self._best, self._trainer, self._setup.model, self._table)
            self._best, place.has_stopped = {}, True
        self._calibrate()
        place.seconds = time.perf_counter() - self._began
        self._save_checkpoint()
        best = f"; the best was epoch {place.best_epoch} of {place.epochs}" * (epochs == "auto")
        console.print(
            f"trained on {counted(place.examples, 'example')} in {place.seconds:.1f} s, "
            f"{place.examples / place.seconds:,.0f} a second{best}",
            soft_wrap=True,
        )

    def _is_over(self) -> bool:
        if (epochs := self._job.train.epochs) == "auto":
            return has_converged(self._place.validation_losses, self._schedule.steps)
        return self._place.epochs >= epochs

    def _train(self, tally: Tensor | None, progress: Progress, metrics: Metrics) -> Figures:
        place, schedule, epochs = self._place, self._schedule, self._job.train.epochs

        def on_pass(result: core.PassResult) -> None:
            self._end_pass(result)
            so_far = result.scores
            done = place.examples + so_far.examples
            figures = {"epoch": place.epochs + 1, "examples": done, "loss": so_far.log_loss}
            figures |= {"auc": so_far.auc, "examples_per_s": done / place.seconds}
            metrics.record("train", place.steps, figures)
            text = f"epoch {place.epochs + 1}{'' if epochs == 'auto' else f'/{epochs}'}"
            text += f"  {done:,} examples  training loss {so_far.log_loss:.4f}"
            text += f"  {done / place.seconds:,.0f} examples/s"
            progress.show(place.epochs + min(1, place.steps_in_epoch / schedule.steps), text)

        self._set_rate()
        number = place.epochs_before + place.epochs
        scores = self._trainer.train(
            self._setup.rows.for_epoch(number),
            number,
            schedule.shuffle_window,
            schedule.stops,
            on_pass,
            place.steps_in_epoch,
            tally,
        )
        if scores.examples == 0:
            raise DataError("[data]: negative_keep_rate leaves no examples")
        place.epochs, place.steps_in_epoch = place.epochs + 1, 0
        place.examples += scores.examples
        if place.first_rows and (count := scores.examples - place.first_rows[0]) > 0:
            predicted = scores.examples * scores.predicted_rate - math.prod(place.first_rows)
            place.last_rows = count, predicted / count
        return figures_of(scores, self._setup.rows.reader)

    def _end_pass(self, result: core.PassResult) -> None:
        place = self._place
        self._sigterm.hold()
        if self._dump:
            self._dump.fields("train", result)
            self._dump.parameters(self._trainer, result.steps_done)
        place.steps_in_epoch += result.steps_done - place.steps
        place.steps, place.seconds = result.steps_done, time.perf_counter() - self._began
        if place.steps_in_epoch == self._schedule.settled_at:
            place.first_rows = result.scores.examples, result.scores.predicted_rate
        if self._checkpoints and (
            place.steps % self._checkpoints.every == 0 or self._sigterm.has_come
        ):
            self._save_checkpoint()
            self._sigterm.hold()
        if place.steps_in_epoch in self._schedule.stops:
            self._set_rate()

    def _set_rate(self) -> None:
        schedule, step = self._schedule, self._place.steps_in_epoch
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
        place = self._place
        if validation and self._job.train.epochs == "auto":
            loss, earlier = validation["log_loss"], place.validation_losses
            place.validation_losses = [*earlier, loss]
            if earlier and loss >= min(earlier):
                return
            self._best = copy_state(self._trainer, self._setup.model, self._table)
        place.figures, place.validation, place.best_epoch = training, validation, place.epochs

    def _calibrate(self) -> None:
        """In their own order the latest rows set the rate, and the earlier ones must not."""
        setup, place, rows = self._setup, self._place, self._setup.rows
        if not setup.inputs.choices.mixes:
            return
        unseen = UnseenRows(*place.last_rows) if place.last_rows and place.epochs == 1 else None
        if rows.held_out and place.validation:
            unseen = UnseenRows(rows.held_out, place.validation["predicted_rate"] or 0)
        shift = shift_for(self._trainer, rows.sample.examples(), self._bias, rows.rate, unseen)
        set_shift(self._trainer, shift * (trust_in(rows.clicks) if setup.inputs.earlier else 1))
        place.validation = self._validate()

    def _save_checkpoint(self) -> None:
        if self._checkpoints is None:
            return
        self._sigterm.hold()
        self._place.dump = self._dump.settle() if self._dump else None
        self._checkpoints.save(self._place, self._trainer, self._table, self._best)
        self._sigterm.release()
