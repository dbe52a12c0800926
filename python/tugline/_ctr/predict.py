"""Scores raw rows with a saved click-through model."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from tugline._checks import absolute_path
from tugline._ctr.folder import SavedModel, read_model
from tugline._data.schema import Schema, files_of
from tugline._errors import ConfigError
from tugline._jobs.progress import Progress
from tugline._native import core
from tugline._nodes.handles import StrPath, Turn, closer_of
from tugline._nodes.ranks import callers_threads, job_options
from tugline._storage.files import replacing
from tugline._storage.locks import reading

_MEMORY_BYTES = 256 << 20
_TIMEOUT_S = 30.0
_PROBABILITY = "probability"
_KEPT_SEPARATOR = "\x1f"
# What a spreadsheet would run. Ids such as -12, +4420 and @name are not among them.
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
        self._turn = Turn(delays_forks=True)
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
        with self._starting() as site:
            self._table = saved.open_table(site, [0])
            self._start_worker(site)

    @contextmanager
    def _starting(self) -> Iterator[core.Site]:
        site = core.Site(job_options(1, callers_threads(), _TIMEOUT_S, alone=True))
        self._closer = closer_of(self, site, self._turn)
        try:
            yield site
        except BaseException:
            self._closer.detach()
            site.close()
            raise
        self._site = site

    def _start_worker(self, site: core.Site) -> None:
        options = self._options | {"threads": callers_threads()}
        self._trainer = core.Trainer(site, self._table._place(), options, self._model)
        self._trainer.store(list(self._dense), list(self._dense.values()))

    def _restart_in_child(self) -> None:
        """New threads take over the inherited rows. The folder may hold another model by now."""
        with self._starting() as site:
            self._start_worker(site)
            site.adopt_table_shards(self._site)
        self._turn.is_inherited = False

    def predict(self, columns: Mapping[str, Any]) -> NDArray[np.float64]:
        """The click probability of each row, given each column's raw values by its name.

        Raises:
            DataError: A column is missing, or a value cannot be read.
        """
        parts = [np.empty(0)]
        # A fork must not find Arrow busy either.
        with self._turn:
            self._score(self._schema.source_of(columns), lambda _, values: parts.append(values))
        return np.concatenate(parts)

    def close(self) -> None:
        """Gives the table's memory back. Calling it is optional."""
        self._is_closed = True
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _score(
        self, source: core.ExampleSource, take: Callable[[list[str], NDArray[np.float64]], object]
    ) -> int:
        """The caller has the turn."""

        def on_pass(result: core.PassResult) -> None:
            take(result.ids, result.outputs[0].double().sigmoid().numpy())

        if self._turn.is_inherited and not self._is_closed:
            self._restart_in_child()
        if not self._closer.alive:
            raise ConfigError("the predictor is closed")
        return self._trainer.predict(source, on_pass).examples


def predict_files(
    model_dir: Path, pattern: str, output: Path, keep: list[str], console: Console
) -> int:
    """Writes a CSV file, and returns the number of its rows."""
    files = files_of("DATA", [pattern])
    if output.exists() and any(map(output.samefile, files)):
        raise ConfigError(f"--output is the data file {output}")
    keep = list(dict.fromkeys(keep))
    if _PROBABILITY in keep:
        raise ConfigError(f"--keep {_PROBABILITY}: that is the name of the new column")
    with Predictor(model_dir) as predictor, replacing(output) as file:
        writer = csv.writer(file, lineterminator="\n")
        # The plain writer leaves a carriage return unquoted.
        quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerow([*map(_as_text, keep), _PROBABILITY])

        reader, done = predictor._schema.reader(files, False, keep=keep), 0

        def write(ids: list[str], probabilities: NDArray[np.float64]) -> None:
            nonlocal done
            done += len(probabilities)
            progress.show(reader.fraction_read(), f"{done:,} rows")
            texts = [f"{value:.9g}" for value in probabilities.tolist()]
            if not keep:
                file.writelines(text + "\n" for text in texts)
                return
            for kept, text in zip(ids, texts, strict=True):
                cells = map(_as_text, kept.split(_KEPT_SEPARATOR, len(keep) - 1))
                (quoting_writer if "\r" in kept else writer).writerow([*cells, text])

        with Progress(console, 1, "rows", is_brief=True) as progress, predictor._turn:
            return predictor._score(reader.source(), write)


def _as_text(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) else cell
