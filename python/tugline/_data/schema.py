"""Turns data files and raw columns into the examples of a click-through model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import ValidationError

from tugline._base.errors import ConfigError, DataError
from tugline._base.native import core
from tugline._data.columns import read_columns
from tugline._data.data_table import DataTable
from tugline._data.fields import Fields
from tugline._data.files import DataFile
from tugline._data.formats import read_file
from tugline._data.inference import infer_fields
from tugline._data.reading import Reading


class Schema:
    """The use of each column. A trained model stores it, and needs nothing else to read data."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.slots = list(fields.slots)
        # One name for each float.
        self.dense = [
            name if width == 1 else f"{name}[{place}]"
            for name, width in fields.dense_widths
            for place in range(width)
        ]

    @classmethod
    def infer(cls, table: DataTable, files: list[DataFile], stored: Self | None = None) -> Self:
        """Infers from a few megabytes. `stored` supplies the key rules and any unset columns."""
        return cls(infer_fields(table, files, stored.fields if stored else None))

    def to_json(self) -> dict[str, Any]:
        return self.fields.model_dump(mode="json")

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        try:
            return cls(Fields.model_validate(stored))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise ConfigError(f"the model's schema is damaged: {place}: {problem['msg']}") from None

    def differences(self, other: "Schema") -> list[str]:
        """Lists the differences that prevent a warm start from this schema with `other`."""
        found = []
        for kind, old, new in (
            ("sparse", self.slots, other.slots),
            ("dense", self.dense, other.dense),
        ):
            found += [f"the {kind} column {name!r} is gone" for name in sorted({*old} - {*new})]
            found += [f"the {kind} column {name!r} is new" for name in sorted({*new} - {*old})]
            if old != new and sorted(old) == sorted(new):
                found.append(f"the {kind} columns were in the order {old}, and are now in {new}")
        before, now = self.fields.multi, other.fields.multi
        for name in sorted((before.keys() ^ now.keys()) & {*self.slots} & {*other.slots}):
            found.append(
                f"{name!r} is {'no longer' if name in before else 'now'} listed in `multi`"
            )
        for label in map(core.canonical_label, self.fields.positive):
            if label in other.fields.negative:
                found.append(f"the label {label!r} was positive, and is now negative")
        return found

    def reader(
        self,
        files: Sequence[DataFile],
        labelled: bool,
        skip_bad_rows: bool = False,
        keep: Sequence[str] = (),
    ) -> "Reader":
        """The text of the columns `keep`, or with labels the `id`, goes to `Examples.ids`."""
        if labelled and not keep and self.fields.id is not None:
            keep = [self.fields.id]
        return Reader(files, Reading(self.fields, labelled, list(keep), skip_bad_rows))

    def examples_of(
        self, columns: Mapping[str, Any], keep: Sequence[str] = ()
    ) -> list[core.Examples]:
        """Unlabelled rows from lists, NumPy, pandas or Arrow."""
        return read_columns(columns, Reading(self.fields, False, keep))


class Reader:
    """Reads some files in order, as often as it is asked to, a block at a time."""

    def __init__(self, files: Sequence[DataFile], reading: Reading) -> None:
        self._files, self._latest = files, reading
        self._bytes = max(1, sum(file.size for file in files))
        # The bytes of the finished files, and of the current one.
        self._sizes = 0, 0

    @property
    def skipped(self) -> int:
        """The bad rows of the latest reading."""
        return self._latest.skipped

    @property
    def first_skipped(self) -> DataError | None:
        return self._latest.first_skipped

    def chunks(self) -> Iterator[core.Examples]:
        """Starts a new pass over the files. Any thread may consume it."""
        self._latest = replace(self._latest, skipped=0, first_skipped=None, fraction=0.0)
        self._sizes = 0, 0
        return self._chunks(self._latest)

    def fraction_read(self) -> float:
        """Returns the progress of the latest pass, by bytes on disk."""
        done, current = self._sizes
        return min(1.0, (done + current * self._latest.fraction) / self._bytes)

    def _chunks(self, reading: Reading) -> Iterator[core.Examples]:
        is_empty, done = True, 0
        for file in self._files:
            self._sizes = done, file.size
            for examples in read_file(file, reading):
                is_empty = False
                yield examples
            reading.fraction, done = 0.0, done + file.size
        self._sizes = self._bytes, 0
        if is_empty and (first := reading.first_skipped):
            raise DataError(
                f"every row is bad; the first: {first}", first.file, first.line, first.column
            )
