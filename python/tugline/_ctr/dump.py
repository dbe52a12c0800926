"""Writes chosen fields and parameters as text, in PaddlePaddle's line formats."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from xxhash import xxh64_intdigest

from tugline._base.errors import ConfigError, Error, suggestion
from tugline._base.native import core
from tugline._jobs.files.ctr_tables import DumpTable
from tugline._storage.files import sync

_PARAMETERS = "parameters"
_ONE_LINE = str.maketrans("\t\r\n", "   ")


def outputs_for(table: DumpTable | None) -> list[str]:
    """What the programs must fetch."""
    return ["logits", *(name for name in ("pooled", "dense") if table and name in table.fields)]


def check_dump(table: DumpTable, state: list[str]) -> None:
    if not table.fields and not table.parameters:
        raise ConfigError("[dump]: it needs fields or parameters")
    for name in table.parameters:
        if name not in state:
            hint = suggestion(name, state) or f"; it has {', '.join(state)}"
            raise ConfigError(f"[dump]: parameters names {name!r}, which the model lacks{hint}")


class Dump:
    def __init__(
        self, table: DumpTable, has_train: bool, has_test: bool, cursor: dict[str, int] | None
    ) -> None:
        """With a `cursor` from `flush`, it truncates the files to that point, and appends."""
        self._table = table
        self._folder = Path(table.folder)
        parts = ["train"] * has_train + ["test"] * has_test if table.fields else []
        self._rows = dict.fromkeys(parts, 0)
        self._parts = parts + [_PARAMETERS] * (has_train and bool(table.parameters))
        cursor = cursor or {}
        self._rows["train"] = cursor.get("rows", 0)
        with self._reporting(ConfigError):
            self._folder.mkdir(parents=True, exist_ok=True)
            for part in self._parts:
                with self._path(part).open("ab") as file:
                    size, wanted = os.fstat(file.fileno()).st_size, cursor.get(part, 0)
                    if size > wanted:
                        file.truncate(wanted)
                if size < wanted:
                    warnings.warn(
                        f"{self._path(part)} has lost lines since the checkpoint", stacklevel=1
                    )

    def flush(self) -> dict[str, int]:
        """Syncs the training dumps to disk, and returns their sizes."""
        paths = {part: self._path(part) for part in self._parts if part != "test"}
        with self._reporting(Error):
            for path in (*filter(Path.is_file, paths.values()), self._folder):
                sync(path)
            sizes = {part: path.stat().st_size for part, path in paths.items()}
        return sizes | {"rows": self._rows["train"]}

    def fields(self, part: str, result: core.PassResult) -> None:
        if not self._table.fields:
            return
        first, rows = self._rows[part], len(result.labels)
        self._rows[part] += rows
        ids = result.ids or [str(row) for row in range(first, first + rows)]
        interval = self._table.interval
        chosen = [row for row in range(rows) if xxh64_intdigest(ids[row].encode()) % interval == 0]
        values = dict(zip(outputs_for(self._table), result.outputs, strict=True))
        values |= {"label": result.labels, "prediction": values["logits"].sigmoid()}

        def line(row: int) -> str:
            cells = ((name, values[name][row]) for name in self._table.fields)
            fields = (f"{name}:{value.numel()}{_listed(value)}" for name, value in cells)
            # The second column is the sample's content, which no reader keeps.
            return "\t".join([ids[row].translate(_ONE_LINE), "", *fields])

        self._append(part, map(line, chosen))

    def parameters(self, trainer: core.Trainer, step: int) -> None:
        if names := self._table.parameters:
            values = zip(names, trainer.fetch(names), strict=True)
            lines = (f"({step},{name}){_listed(v)}" for name, v in values if v is not None)
            self._append(_PARAMETERS, lines)

    def _path(self, part: str) -> Path:
        return self._folder / f"{part}.dump"

    def _append(self, part: str, lines: Iterator[str]) -> None:
        with self._reporting(Error), self._path(part).open("a", encoding="utf-8") as file:
            file.writelines(line + "\n" for line in lines)

    @contextmanager
    def _reporting(self, kind: type[Error]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise kind(f"[dump]: cannot write in the folder {self._folder}: {error}") from None


def _listed(values: Tensor) -> str:
    # Nine digits give a float32 back exactly.
    return "".join(f":{value:.9g}" for value in values.flatten().tolist())
