"""Scores raw rows with a saved click-through model."""

import csv
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from tugline._base.checks import absolute_path
from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._cluster.handles import JobLock, StrPath, closer_of
from tugline._cluster.ranks import callers_threads, job_options
from tugline._ctr.folder import SavedModel, read_model
from tugline._ctr.unknown_keys import UnknownKeys
from tugline._data.files import files_of
from tugline._data.reading import KEPT_SEPARATOR
from tugline._data.schema import Schema
from tugline._jobs.progress import Progress
from tugline._storage.files import replacing
from tugline._storage.locks import reading

_MEMORY_BYTES = 256 << 20
_TIMEOUT_S = 30.0
_PROBABILITY = "probability"
# Smaller calls are not checked for unknown keys.
_ROWS_TO_CHECK = 100
# Matches cells that a spreadsheet would run as formulas, but not ids such as -12, +4420 or @name.
_FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


class Predictor:
    """A trained click-through model, from the `output` folder of its job.

    It needs none of the model's source, and never adds a row to the table. It also works in a
    forked child, which shares the table's memory with its parent.

    Raises:
        ConfigError: The folder holds no such model, or a damaged one.
    """

    __module__ = "tugline"

    def __init__(self, model_dir: StrPath) -> None:
        # A job that retrains the model must not replace it between the manifest and the rows.
        with reading(folder := absolute_path("model_dir", model_dir)):
            self._open(read_model(folder))

    def _open(self, saved: SavedModel) -> None:
        manifest = saved.manifest
        self._schema = Schema.from_json(manifest.data)
        self._slots_in_training = manifest.slots_in_training
        self._slots_reported: set[str] = set()
        self._large_calls = 0
        self._job_lock = JobLock(delays_forks=True)
        self._is_closed = False
        self._options = {
            "worker_ranks": [0],
            "batch_size": manifest.batch_size,
            "slots": manifest.slots,
            "dense_width": manifest.dense_width,
            "mean_pooling": manifest.model.pooling == "mean",
            "k": 1,
            "negative_keep_rate": 1.0,
            "memory_bytes": _MEMORY_BYTES,
            # Without labels there is no AUC, and each call would pay for the buckets.
            "auc_buckets": 1,
        }
        self._model = {"predict": saved.program, "outputs": ["logits"]}
        self._dense = saved.state_of_program()
        with self._starting() as server:
            self._table = saved.open_table(server, [0])
            self._rows = self._table._core
            self._start_worker(server)

    @contextmanager
    def _starting(self) -> Iterator[core.ParameterServerJob]:
        server = core.ParameterServerJob(job_options(1, callers_threads(), _TIMEOUT_S, alone=True))
        self._closer = closer_of(self, server, self._job_lock)
        try:
            yield server
        except BaseException:
            self._closer.detach()
            server.close()
            raise
        self._server = server

    def _start_worker(self, server: core.ParameterServerJob) -> None:
        options = self._options | {"threads": callers_threads()}
        self._trainer = core.Trainer(server, self._table._place(), options, self._model)
        self._trainer.store(list(self._dense), list(self._dense.values()))

    def _restart_in_child(self) -> None:
        """New threads take over the inherited rows. The folder may hold another model by now."""
        with self._starting() as server:
            self._start_worker(server)
            server.adopt_table_shards(self._server)
            self._rows = self._rows.on_server(server)
        self._job_lock.is_inherited = False

    def predict(self, columns: Mapping[str, Any]) -> NDArray[np.float64]:
        """The click probability of each row, given each column's raw values by its name.

        The logger "tugline" warns, once for each slot, of a call in which far more keys are
        unknown than training would lead one to expect.

        Raises:
            DataError: A column is missing, or a value cannot be read.
        """
        parts = [np.empty(0)]
        # A fork must not find Arrow busy either.
        with self._job_lock:
            chunks = self._schema.examples_of(columns)
            is_large = sum(map(len, chunks)) >= _ROWS_TO_CHECK
            self._large_calls += is_large
            # Check exponentially less often, so that a server does not pay for it.
            is_checked = is_large and self._large_calls.bit_count() == 1
            unknown = self._unknown_keys() if is_checked else None
            source = core.ExampleSource(unknown.watch(chunks) if unknown else iter(chunks))
            self._score(source, lambda _, values: parts.append(values))
            if unknown and (drifted := set(unknown.look_up(self._rows)) - self._slots_reported):
                self._slots_reported |= drifted
                for line in unknown.drift_warnings(
                    partial(self._schema.examples_of, columns), drifted
                ):
                    logging.getLogger("tugline").warning("tugline: %s", line)
        return np.concatenate(parts)

    def close(self) -> None:
        """Gives the table's memory back. Calling it is optional."""
        self._is_closed = True
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unknown_keys(self) -> UnknownKeys:
        return UnknownKeys(self._schema.slots, self._slots_in_training)

    def _score(
        self, source: core.ExampleSource, take: Callable[[list[str], NDArray[np.float64]], object]
    ) -> None:
        """The caller must hold the job's lock."""

        def on_pass(result: core.PassResult) -> None:
            take(result.ids, result.outputs[0].double().sigmoid().numpy())

        if self._job_lock.is_inherited and not self._is_closed:
            self._restart_in_child()
        if not self._closer.alive:
            raise ConfigError("the predictor is closed")
        self._trainer.predict(source, on_pass)


def predict_files(
    model_dir: Path,
    pattern: str,
    output: Path,
    keep: list[str],
    given: dict[str, str],
    console: Console,
) -> int:
    """Writes a CSV file, and returns the number of its rows. `given` are keys of [data]."""
    files = files_of("DATA", [pattern])
    if output.exists() and any(not file.remote and output.samefile(file.name) for file in files):
        raise ConfigError(f"--output is the data file {output}")
    keep = list(dict.fromkeys(keep))
    if _PROBABILITY in keep:
        raise ConfigError(f"--keep {_PROBABILITY}: that is the name of the new column")
    with Predictor(model_dir) as predictor, replacing(output) as file:
        writer = csv.writer(file, lineterminator="\n")
        # The plain writer leaves a carriage return unquoted.
        quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerow([*map(_as_text, keep), _PROBABILITY])

        schema, unknown = (
            Schema(predictor._schema.fields.replace(**given)),
            predictor._unknown_keys(),
        )
        reader, done = schema.reader(files, False, keep=keep), 0

        def write(ids: list[str], probabilities: NDArray[np.float64]) -> None:
            nonlocal done
            done += len(probabilities)
            progress.show(reader.fraction_read(), f"{done:,} rows")
            texts = [f"{value:.9g}" for value in probabilities.tolist()]
            if not keep:
                file.writelines(text + "\n" for text in texts)
                return
            for kept, text in zip(ids, texts, strict=True):
                cells = map(_as_text, kept.split(KEPT_SEPARATOR, len(keep) - 1))
                (quoting_writer if "\r" in kept else writer).writerow([*cells, text])

        with Progress(console, 1, "rows", is_brief=True) as progress, predictor._job_lock:
            predictor._score(core.ExampleSource(unknown.watch(reader.chunks())), write)
        lines = unknown.report(
            predictor._rows, lambda keep: schema.reader(files, False, keep=keep).chunks()
        )
        if unknown.shares:
            console.print("\n".join(lines), soft_wrap=True)
        return done


def _as_text(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) else cell
