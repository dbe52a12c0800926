"""Turns data files and raw columns into the examples of a click-through model."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from tugline._data.arrow import read_columns
from tugline._data.formats import read_file
from tugline._data.inference import infer_fields
from tugline._data.reading import Fields, Reading
from tugline._errors import ConfigError, DataError, suggestion
from tugline._job_files.data_table import DataTable
from tugline._native import core


def files_of(key: str, patterns: list[str]) -> list[Path]:
    """The files that match, sorted within each pattern. `key` names the patterns in a message."""
    files: list[Path] = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        # A name with brackets in it is no pattern. Path.glob takes no absolute one.
        found = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = sorted(match for match in map(Path, found) if match.is_file())
        if not matches:
            raise ConfigError(f"{key}: {_why_nothing_matches(path)}")
        files += matches
    return list(dict.fromkeys(files))


def _why_nothing_matches(path: Path) -> str:
    if path.is_dir():
        return f"{path} is a folder; name its files, as in {str(path / '*')!r}"
    if path.exists():
        return f"{path} is not a regular file, and data is read more than once"
    neighbours = [other.name for other in path.parent.glob("*")]
    return f"no file matches {str(path.absolute())!r}{suggestion(path.name, neighbours)}"


class Schema:
    """Which columns are what. A trained model stores it, and needs no more to read data."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self.slots = list(fields.slots)
        # One name for each float.
        self.dense = [
            name if width == 1 else f"{name}[{place}]"
            for name, width in fields.dense_widths
            for place in range(width)
        ]

    @classmethod
    def infer(cls, table: DataTable, first_file: Path) -> Self:
        """Reads the file's first megabytes, and warns of slots whose values are all distinct."""
        return cls(infer_fields(table, first_file))

    def to_json(self) -> dict[str, Any]:
        return self._fields.model_dump(mode="json")

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        try:
            return cls(Fields.model_validate(stored))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise ConfigError(f"the model's schema is damaged: {place}: {problem['msg']}") from None

    def differences(self, other: "Schema") -> list[str]:
        """What keeps a model that was trained with this schema from going on with `other`."""
        found = []
        for kind, old, new in (
            ("sparse", self.slots, other.slots),
            ("dense", self.dense, other.dense),
        ):
            found += [f"the {kind} column {name!r} is gone" for name in old if name not in new]
            found += [f"the {kind} column {name!r} is new" for name in new if name not in old]
            if old != new and sorted(old) == sorted(new):
                found.append(f"the {kind} columns were in the order {old}, and are now in {new}")
        for name in self.slots:
            before, now = self._fields.multi.get(name), other._fields.multi.get(name)
            if name in other.slots and (before is None) != (now is None):
                found.append(f"{name!r} is {'no longer' if before else 'now'} listed in `multi`")
        for label in self._fields.positive:
            if label in other._fields.negative:
                found.append(f"the label {label!r} was positive, and is now negative")
        return found

    def reader(
        self,
        files: Sequence[Path],
        labelled: bool,
        skip_bad_rows: bool = False,
        keep: Sequence[str] = (),
    ) -> "Reader":
        """The text of the columns `keep`, or with labels the `id`, goes to `Examples.ids`."""
        if labelled and not keep and self._fields.id is not None:
            keep = [self._fields.id]
        return Reader(self._fields, files, labelled, skip_bad_rows, keep)

    def source_of(self, columns: Mapping[str, Any]) -> core.ExampleSource:
        """Unlabelled rows from lists, NumPy, pandas or Arrow. A fault raises here, not later."""
        return core.ExampleSource(iter(read_columns(columns, Reading(self._fields, False))))


class Reader:
    """Reads some files in order, as often as it is asked to, a megabyte at a time."""

    def __init__(
        self,
        fields: Fields,
        files: Sequence[Path],
        labelled: bool,
        skip_bad_rows: bool,
        keep: Sequence[str],
    ) -> None:
        self._files = [Path(file) for file in files]
        self._sizes = [file.stat().st_size if file.is_file() else 0 for file in self._files]
        self._latest = Reading(fields, labelled, list(keep), skip_bad_rows)
        self._files_done = 0

    @property
    def skipped(self) -> int:
        """The bad rows of the latest reading."""
        return self._latest.skipped

    @property
    def first_skipped(self) -> DataError | None:
        return self._latest.first_skipped

    def source(self) -> core.ExampleSource:
        """A fresh reading. Any thread may draw on it and destroy it, with or without the GIL."""
        self._latest, self._files_done = self._fresh(self._latest.is_quiet), 0
        return core.ExampleSource(self._chunks(self._latest))

    def fraction_read(self) -> float:
        """Of the latest reading, by the bytes on disk."""
        done = self._files_done
        if done == len(self._files):
            return 1.0
        read = sum(self._sizes[:done]) + self._sizes[done] * self._latest.fraction
        return min(1.0, read / max(1, sum(self._sizes)))

    def dense_sample(self, rows: int) -> NDArray[np.float32]:
        """The dense values of at most the first `rows` rows, with NaN where one is missing."""
        reading = self._fresh(is_quiet=True)
        width = sum(width for _, width in reading.fields.dense_widths)
        parts, count = [np.empty((0, width), np.float32)], 0
        for examples in self._chunks(reading):
            parts.append(examples.dense.reshape(len(examples), width))
            count += len(examples)
            if count >= rows:
                break
        return np.concatenate(parts)[:rows]

    def _fresh(self, is_quiet: bool) -> Reading:
        last = self._latest
        return Reading(last.fields, last.labelled, last.keep, last.skip_bad_rows, is_quiet)

    def _chunks(self, reading: Reading) -> Iterator[core.Examples]:
        is_empty = True
        for done, path in enumerate(self._files, 1):
            for examples in read_file(path, reading):
                is_empty = False
                yield examples
            reading.fraction = 0.0
            if reading is self._latest:
                self._files_done = done
        if is_empty and (first := reading.first_skipped):
            raise DataError(
                f"every row is bad; the first: {first}", first.file, first.line, first.column
            )
