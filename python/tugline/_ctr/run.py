"""A click-through job on one set of nodes: trains, shrinks the table, tests and saves."""

import math
import time
from typing import Any

from rich import filesize
from rich.console import Console
from torch import Tensor

from tugline._ctr.capture import hyperparameters
from tugline._ctr.checkpoints import Checkpoints, Place, Saved
from tugline._ctr.dump import Dump
from tugline._ctr.folder import Manifest, holds_model, write_model
from tugline._ctr.setup import Setup
from tugline._ctr.site import trainer_options
from tugline._ctr.state import fetch_state
from tugline._data.schema import Reader
from tugline._errors import DataError
from tugline._job_files.jobs import CtrJob
from tugline._jobs.fingerprints import fingerprints_of
from tugline._jobs.metrics import Metrics
from tugline._jobs.progress import Progress
from tugline._jobs.sigterm import Sigterm
from tugline._native import core
from tugline._sparse.table import SparseTable

# Gradients are those of a batch's mean loss, so plain SGD needs a large rate.
_TABLE_RATES = {"sgd": 5.0, "adagrad": 0.1, "adam": 0.01, "show_click": 0.05}
_DENSE_RATE = 0.005
# Adam moves a weight by about its rate in a step, and a linear model's have far to go.
_LINEAR_RATE = 0.05
_INITIAL_RANGE = 0.05
_EVICTION_KEYS = {"decay", "delete_threshold", "delete_after_unseen_days"}


class Run:
    def __init__(
        self,
        job: CtrJob,
        setup: Setup,
        site: core.Site,
        table: SparseTable,
        console: Console,
        metrics: Metrics,
        checkpoints: Checkpoints | None,
        sigterm: Sigterm,
    ) -> None:
        self._job, self._setup, self._table, self._console = job, setup, table, console
        self._metrics, self._checkpoints, self._sigterm = metrics, checkpoints, sigterm
        self._dump: Dump | None = None
        options = trainer_options(job, setup.layout, site)
        options |= {"slots": setup.sizes.slots, "dense_width": setup.sizes.dense_width}
        options["checkpoint_steps"] = checkpoints.every if checkpoints else 0
        self._trainer = core.Trainer(site, self._table._place(), options, setup.model.message)
        rate = job.train.lr or (_LINEAR_RATE if job.model.type == "lr" else _DENSE_RATE)
        state = setup.model.state | {core.HYPERPARAMETERS: hyperparameters(rate)}
        self._trainer.store(list(state), list(state.values()))
        earlier = setup.earlier and setup.earlier.manifest
        self._place = Place(earlier.steps, earlier.epochs) if earlier else Place(0, 0)

    def to_the_end(self, saved: Saved | None) -> dict[str, Any]:
        job, setup = self._job, self._setup
        if saved and self._checkpoints:
            self._checkpoints.restore(saved, self._trainer)
            self._place = saved.place
            self._say(f"resuming after step {saved.place.steps}, from {saved.folder}")
        place = self._place
        self._trainer.steps_done = place.steps
        self._dump = Dump(job.dump, bool(setup.test_files), place.dump) if job.dump else None
        if place.epochs < job.train.epochs:
            place.ending = None
            self._train(saved.tally if saved else None)
        report = {"train": place.figures | {"examples": place.examples}}
        report["train"] |= {"examples_per_s": place.examples / place.seconds}
        report["train"] |= {"seconds": place.seconds, "steps": place.steps}
        # Before the test, so that its figures are the saved model's.
        if job.table.model_fields_set & _EVICTION_KEYS:
            self._say(f"shrink: evicted {counted(self._table.shrink(), 'row')}")
        if setup.test_files:
            report["test"] = self._test()
            self._metrics.record("test", place.steps, report["test"])
        rows, size = len(self._table), self._table._bytes()
        self._say(f"table: {counted(rows, 'row')}, {filesize.decimal(size)}")
        report["table"] = {"rows": rows, "bytes": size}
        self._sigterm.hold()
        if not _has_saved_its_model(job, setup, place):
            self._save_model()
        if self._checkpoints:
            test = fingerprints_of(setup.test_files)
            place.ending = {"report": report, "output": job.output, "test": test}
            self._checkpoints.mark_finished(place)
        return report

    def _train(self, tally: Tensor | None) -> None:
        place, epochs = self._place, self._job.train.epochs
        start = time.perf_counter() - place.seconds

        def on_pass(result: core.PassResult) -> None:
            self._sigterm.hold()
            so_far = result.scores
            if self._dump:
                self._dump.fields("train", result)
                self._dump.parameters(self._trainer, result.steps_done)
            place.steps_in_epoch += result.steps_done - place.steps
            place.steps, place.seconds = result.steps_done, time.perf_counter() - start
            if self._checkpoints and (
                place.steps % self._checkpoints.every == 0 or self._sigterm.has_come
            ):
                self._save_checkpoint()
                self._sigterm.hold()
            done = place.examples + so_far.examples
            figures = {"epoch": place.epochs + 1, "examples": done, "loss": so_far.log_loss}
            figures |= {"auc": so_far.auc, "examples_per_s": done / place.seconds}
            self._metrics.record("train", place.steps, figures)
            text = f"epoch {place.epochs + 1}/{epochs}  {done:,} examples"
            text += f"  loss {so_far.log_loss:.4f}  {done / place.seconds:,.0f} examples/s"
            progress.show(place.epochs + reader.fraction_read(), text)

        with Progress(self._console, epochs, "examples") as progress:
            while place.epochs < epochs:
                files, skips = self._setup.train_files, self._job.data.skip_bad_rows
                reader = self._setup.schema.reader(files, True, skips)
                epoch = place.epochs_before + place.epochs
                scores = self._trainer.train(
                    reader.source(), epoch, on_pass, place.steps_in_epoch, tally
                )
                if scores.examples == 0:
                    raise DataError("[data]: the files of train have no examples")
                place.epochs, place.steps_in_epoch, tally = place.epochs + 1, 0, None
                place.examples += scores.examples
                place.figures = _figures(scores, reader)
        place.seconds = time.perf_counter() - start
        self._save_checkpoint()
        self._say(
            f"trained on {counted(place.examples, 'example')} in {place.seconds:.1f} s, "
            f"{place.examples / place.seconds:,.0f} a second"
        )
        self._shown("train", place.figures, reader)

    def _save_checkpoint(self) -> None:
        if self._checkpoints is None:
            return
        self._sigterm.hold()
        self._place.dump = self._dump.settle() if self._dump else None
        self._checkpoints.save(self._place, self._trainer, self._table)
        self._sigterm.release()

    def _test(self) -> dict[str, Any]:
        def on_pass(result: core.PassResult) -> None:
            if self._dump:
                self._dump.fields("test", result)
            progress.show(reader.fraction_read(), f"testing  {result.scores.examples:,} examples")

        files, skips = self._setup.test_files, self._job.data.skip_bad_rows
        reader = self._setup.schema.reader(files, True, skips)
        with Progress(self._console, 1, "examples") as progress:
            scores = self._trainer.predict(reader.source(), on_pass)
        if scores.examples == 0:
            raise DataError("[data]: the files of test have no examples")
        return self._shown("test", _figures(scores, reader), reader)

    def _shown(self, part: str, figures: dict[str, Any], reader: Reader) -> dict[str, Any]:
        known = {name: math.nan if value is None else value for name, value in figures.items()}
        has_one_class = known["actual_rate"] in (0, 1)
        auc = "none (all labels are the same)" if has_one_class else f"{known['auc']:.4f}"
        self._say(
            f"{part}: AUC {auc}, log loss {known['log_loss']:.4f}, click rate "
            f"{known['predicted_rate']:.2%} predicted and {known['actual_rate']:.2%} actual"
        )
        if skipped := reader.skipped:
            self._say(
                f"{part}: skipped {counted(skipped, 'bad row')}, first {reader.first_skipped}"
            )
        return figures

    def _save_model(self) -> None:
        job, setup = self._job, self._setup
        if setup.output is None:
            return
        tensors = fetch_state(self._trainer, setup.model)
        manifest = Manifest(
            data=setup.schema.to_json(),
            model=job.model,
            table_optimizer=job.table.optimizer,
            batch_size=job.train.batch_size,
            slots=setup.sizes.slots,
            dense_width=setup.sizes.dense_width,
            steps=self._trainer.steps_done,
            epochs=self._place.epochs_before + job.train.epochs,
        )
        program = setup.model.message["predict"]
        write_model(setup.output, manifest, program, tensors, self._table.save)
        self._say(f"saved the model in {setup.output}")

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)


def open_table(job: CtrJob, setup: Setup, site: core.Site, saved: Saved | None) -> SparseTable:
    ranks, optimizer = setup.layout.shard_ranks, job.table.optimizer
    chosen = job.table.model_dump(exclude_none=True, exclude={"optimizer"})
    if saved is not None:
        return SparseTable._load_on_site(site, ranks, saved.table, **chosen)
    if setup.earlier is not None:
        return setup.earlier.open_table(site, ranks, **chosen)
    options: dict[str, Any] = {"lr": _TABLE_RATES[optimizer], "seed": job.train.seed}
    if optimizer != "show_click":
        options["initial_range"] = _INITIAL_RANGE
    return SparseTable._on_site(
        site, ranks, setup.sizes.dim, optimizer=optimizer, **options | chosen
    )


def is_over(job: CtrJob, setup: Setup, place: Place) -> bool:
    """Whether nothing is left to train, to test or to save."""
    return (
        place.ending is not None
        and place.epochs == job.train.epochs
        and place.ending["test"] == fingerprints_of(setup.test_files)
        and _has_saved_its_model(job, setup, place)
    )


def _has_saved_its_model(job: CtrJob, setup: Setup, place: Place) -> bool:
    """It must not do so twice, because a later day's may have taken its place."""
    if setup.output is None:
        return True
    return (
        place.ending is not None
        and place.ending["output"] == job.output
        and holds_model(setup.output)
    )


def _figures(scores: core.Scores, reader: Reader) -> dict[str, Any]:
    names = "auc", "log_loss", "predicted_rate", "actual_rate"
    figures = {n: v if math.isfinite(v := getattr(scores, n)) else None for n in names}
    return {"examples": scores.examples, **figures, "skipped_rows": reader.skipped}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
