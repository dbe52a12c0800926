"""A click-through job on one set of nodes: trains, shrinks the table, tests and saves."""

import math
from typing import Any

from rich import filesize
from rich.console import Console

from tugline._base.errors import DataError
from tugline._base.native import core
from tugline._ctr.checkpoints import Checkpoints, Cursor, Saved
from tugline._ctr.dump import Dump
from tugline._ctr.epochs import Epochs
from tugline._ctr.figures import (
    NO_FIGURES,
    Figures,
    counted,
    figures_of,
    format_metrics,
    format_skipped,
)
from tugline._ctr.folder import Manifest, SlotInTraining, holds_model, write_model
from tugline._ctr.inputs import fingerprints_of, real_path_of
from tugline._ctr.normalize import fit
from tugline._ctr.parameter_server import trainer_options
from tugline._ctr.setup import Setup
from tugline._ctr.state import fetch_state
from tugline._ctr.unknown_keys import UnknownKeys, slots_in_training
from tugline._jobs.files.jobs import CtrJob
from tugline._jobs.metrics import Metrics
from tugline._jobs.progress import Progress
from tugline._jobs.sigterm import Sigterm
from tugline._sparse.table import SparseTable

# Gradients are those of a batch's mean loss, so plain SGD needs a large rate.
_TABLE_RATES = {"sgd": 5.0, "adagrad": 0.1, "adam": 0.01, "show_click": 0.05}
_INITIAL_RANGE = 0.05
# Only the latest files are remembered, so that a manifest stays within its size limit.
_MAX_FILES_REMEMBERED = 200_000
_EVICTION_KEYS = {"decay", "delete_threshold", "delete_after_unseen_days"}


class Run:
    def __init__(
        self,
        job: CtrJob,
        setup: Setup,
        server: core.ParameterServerJob,
        table: SparseTable,
        console: Console,
        metrics: Metrics,
        checkpoints: Checkpoints | None,
        sigterm: Sigterm,
    ) -> None:
        self._job, self._setup, self._table, self._console = job, setup, table, console
        self._metrics, self._checkpoints, self._sigterm = metrics, checkpoints, sigterm
        self._dump: Dump | None = None
        options = trainer_options(job, setup.layout, server) | {
            "batch_size": setup.inputs.choices.batch_size
        }
        options |= {"slots": setup.sizes.slots, "dense_width": setup.sizes.dense_width}
        options["checkpoint_steps"] = checkpoints.every if checkpoints else 0
        self._trainer = core.Trainer(server, self._table._place(), options, setup.model.message)
        earlier = setup.inputs.earlier and setup.inputs.earlier.manifest
        self._cursor = Cursor(earlier.steps, earlier.epochs) if earlier else Cursor(0, 0)

    def execute(self, saved: Saved | None) -> dict[str, Any]:
        job, setup, inputs = self._job, self._setup, self._setup.inputs
        self._read_rows()
        slots = self._prepare_model()
        if saved and self._checkpoints:
            self._checkpoints.restore(saved, self._trainer)
            self._cursor = saved.cursor
            self._say(f"resuming after step {saved.cursor.steps}, from {saved.folder}")
        cursor = self._cursor
        self._trainer.steps_done = cursor.steps
        if job.dump:
            self._dump = Dump(job.dump, bool(inputs.train), bool(inputs.test), cursor.dump)
        if inputs.train and not cursor.has_trained(job):
            cursor.ending = None
            cursor.seconds, setup.rows.seconds = cursor.seconds + setup.rows.seconds, 0.0
            Epochs(
                job,
                setup,
                self._trainer,
                self._table,
                cursor,
                self._dump,
                self._checkpoints,
                self._sigterm,
            ).run(saved, self._console, self._metrics)
        # Shrink before the test, so that the test's metrics are those of the saved model.
        if inputs.train and job.table.model_fields_set & _EVICTION_KEYS:
            self._say(f"shrink: evicted {counted(self._table.shrink(), 'row')}")
        report = (self._test(slots) if inputs.test else {}) | self._training_figures()
        rows, size = len(self._table), self._table._bytes()
        self._say(f"table: {counted(rows, 'row')}, {filesize.decimal(size)}")
        report["table"] = {"rows": rows, "bytes": size}
        self._sigterm.hold()
        if inputs.train and not _has_saved_its_model(job, setup, cursor):
            self._save_model(slots)
        if self._checkpoints:
            test = fingerprints_of(inputs.test)
            cursor.ending = {"report": report, "output": job.output, "test": test}
            self._checkpoints.mark_finished(cursor)
        return report

    def _read_rows(self) -> None:
        rows = self._setup.rows
        with Progress(self._console, 1, "rows", is_brief=True) as progress:
            rows.read(
                on_block=lambda: progress.show(
                    rows.reader.fraction_read(), f"reading  {rows.count + rows.held_out:,} rows"
                )
            )

    def _prepare_model(self) -> dict[str, SlotInTraining]:
        """Gives the workers the state to start from, and describes the slots for the model."""
        setup, inputs = self._setup, self._setup.inputs
        sample, state = setup.rows.sample.examples(), setup.model.state
        fit(state, sample.dense.reshape(len(sample), setup.sizes.dense_width))
        self._trainer.store(list(state), list(state.values()))
        if inputs.earlier and not inputs.train:
            return inputs.earlier.manifest.slots_in_training
        if not (inputs.test or setup.output):
            return {}
        return slots_in_training(inputs.schema, inputs.train, setup.rows.singleton_rates)

    def _test(self, slots: dict[str, SlotInTraining]) -> dict[str, Figures]:
        def on_pass(result: core.PassResult) -> None:
            if self._dump:
                self._dump.fields("test", result)
            progress.show(reader.fraction_read(), f"testing  {result.scores.examples:,} examples")

        inputs, skips = self._setup.inputs, self._job.data.skip_bad_rows
        reader = inputs.schema.reader(inputs.test, True, skips)
        unknown = UnknownKeys(inputs.schema.slots, slots)
        with Progress(self._console, 1, "examples", is_brief=True) as progress:
            source = core.ExampleSource(unknown.watch(reader.chunks()))
            scores = self._trainer.predict(source, on_pass)
        if scores.examples == 0:
            raise DataError("[data]: the files of test have no examples")
        figures = figures_of(scores, reader)
        self._metrics.record("test", self._cursor.steps, figures)
        is_held_out = set(map(real_path_of, inputs.test)).isdisjoint(
            map(real_path_of, inputs.train)
        )
        remark = "" if is_held_out else " (on training files, not held out)"
        self._say(f"test{remark}: {format_metrics(figures)}")
        if reader.skipped:
            self._say(f"test: {format_skipped(reader)}")
        if inputs.schema.slots:
            lines = unknown.report(
                self._table._core,
                lambda keep: inputs.schema.reader(inputs.test, True, skips, keep).chunks(),
            )
            self._say("\n".join(f"test: {line}" for line in lines))
        return {"test": figures, "unknown_keys": unknown.shares}

    def _training_figures(self) -> dict[str, Figures]:
        cursor, inputs, report = self._cursor, self._setup.inputs, {}
        if cursor.validation:
            report["validation"] = cursor.validation
            self._say(f"validation: {format_metrics(cursor.validation)}")
        if inputs.train:
            if not (cursor.validation or inputs.test):
                self._say("no rows were held out; set `validation` or `test` to judge the model")
            loss = cursor.figures["log_loss"]
            self._say(f"training (not held out): log loss {math.nan if loss is None else loss:.4f}")
        if self._setup.rows.reader.skipped:
            self._say(f"train: {format_skipped(self._setup.rows.reader)}")
        train = (cursor.figures or NO_FIGURES) | {"examples": cursor.examples}
        train |= {"examples_per_s": cursor.examples and cursor.examples / cursor.seconds}
        train |= {"seconds": cursor.seconds, "steps": cursor.steps, "epochs": cursor.epochs}
        if self._job.train.epochs == "auto":
            train["best_epoch"] = cursor.best_epoch
        return report | {"train": train}

    def _save_model(self, slots: dict[str, SlotInTraining]) -> None:
        job, setup, inputs = self._job, self._setup, self._setup.inputs
        if setup.output is None:
            return
        tensors = fetch_state(self._trainer, setup.model)
        before = inputs.earlier.manifest.trained_on if inputs.earlier else []
        manifest = Manifest(
            data=inputs.schema.to_json(),
            model=setup.settings,
            table_optimizer=job.table.optimizer,
            batch_size=setup.inputs.choices.batch_size,
            slots=setup.sizes.slots,
            dense_width=setup.sizes.dense_width,
            steps=self._trainer.steps_done,
            epochs=self._cursor.epochs_before + self._cursor.epochs,
            slots_in_training=slots,
            trained_on=list(dict.fromkeys([*before, *inputs.contents]))[-_MAX_FILES_REMEMBERED:],
        )
        program = setup.model.message["predict"]
        write_model(setup.output, manifest, program, tensors, self._table.save)
        self._say(f"saved the model in {setup.output}")

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)


def open_table(
    job: CtrJob, setup: Setup, server: core.ParameterServerJob, saved: Saved | None
) -> SparseTable:
    ranks, optimizer = setup.layout.shard_ranks, job.table.optimizer
    chosen = job.table.model_dump(exclude_none=True, exclude={"optimizer"})
    if saved is not None:
        return SparseTable._load_on_server(server, ranks, saved.table, **chosen)
    if setup.inputs.earlier is not None:
        return setup.inputs.earlier.open_table(server, ranks, **chosen)
    options: dict[str, Any] = {"lr": _TABLE_RATES[optimizer], "seed": job.train.seed}
    if optimizer != "show_click":
        options["initial_range"] = _INITIAL_RANGE
    return SparseTable._on_server(
        server, ranks, setup.sizes.dim, optimizer=optimizer, **options | chosen
    )


def is_finished(job: CtrJob, setup: Setup, cursor: Cursor) -> bool:
    """Whether nothing is left to train, to test or to save."""
    return (
        cursor.ending is not None
        and cursor.has_trained(job)
        and cursor.ending["test"] == fingerprints_of(setup.inputs.test)
        and _has_saved_its_model(job, setup, cursor)
    )


def _has_saved_its_model(job: CtrJob, setup: Setup, cursor: Cursor) -> bool:
    """A job must not save twice, because a later day's model may have replaced its own."""
    if setup.output is None:
        return True
    return (
        cursor.ending is not None
        and cursor.ending["output"] == job.output
        and holds_model(setup.output)
    )
