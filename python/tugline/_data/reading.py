"""What a reading of data files asks for, and what it has met so far."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from tugline._errors import DataError, data_error, suggestion
from tugline._job_files.data_table import Format
from tugline._native import core

# The formats in which the key 0 is padding.
PADDED_FORMATS = ("multislot", "slots")
# The slot of all LIBSVM indices that are not named.
LIBSVM_SLOT = "features"


class Fields(BaseModel):
    """The [data] table with nothing left to infer. A trained model stores it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # As the job gave it: without one, each file's is detected.
    format: Format | None
    columns: list[str] | None
    label: str
    positive: list[str]
    negative: list[str]
    weight: str | None
    id: str | None
    slots: list[str]
    # A list, because JSON objects have no order.
    dense_widths: list[tuple[str, int]]
    multi: dict[str, str]
    ignore: list[str]
    zero_is_padding: bool
    # The slots were found in a sample, so another in slot:value text comes as a surprise.
    has_inferred_slots: bool


@dataclass
class Reading:
    """One thread reads; others may look at the counts."""

    fields: Fields
    labelled: bool
    keep: Sequence[str] = ()
    skip_bad_rows: bool = False
    is_quiet: bool = False

    skipped: int = 0
    first_skipped: DataError | None = None
    # Of the file in hand.
    fraction: float = 0.0

    def targets(self) -> list[str]:
        """The columns that only labelled data has."""
        return [name for name in (self.fields.label, self.fields.weight) if name is not None]

    def needed(self) -> list[str]:
        names = self.targets() if self.labelled else []
        names += [name for name, _ in self.fields.dense_widths]
        return list(dict.fromkeys([*names, *self.fields.slots, *self.keep]))

    def check_names(self, names: Sequence[str], file: Path | None, line: int | None = None) -> None:
        for name in self.needed():
            if name not in names:
                shown = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
                hint = suggestion(name, set(names) - {*self.needed()})
                cause = "there is no such column" + (hint or f"; the columns are {shown}")
                raise data_error(file, line, name, cause)
            if names.count(name) > 1:
                raise data_error(file, line, name, "two columns have this name")

    def rules(self, names: Sequence[str], **options: bool) -> dict[str, Any]:
        """The `RowRules` of runtime/data/row_builder.h, for columns in this order."""
        fields = self.fields
        widths = dict(fields.dense_widths)
        starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
        slots = {name: place for place, name in enumerate(fields.slots)}
        columns = [
            {
                "name": name,
                "is_label": self.labelled and name == fields.label,
                "is_weight": self.labelled and name == fields.weight,
                "slot": slots.get(name, -1),
                "dense_width": widths.get(name, 0),
                "dense_at": starts.get(name, 0),
                "separator": fields.multi.get(name, ""),
            }
            for name in names
        ]
        return {
            "columns": columns,
            "kept": [names.index(name) for name in self.keep],
            "positive": fields.positive,
            "negative": fields.negative,
            "zero_is_padding": fields.zero_is_padding,
            "has_decimal_comma": False,
            "absent_is_zero": False,
        } | options

    def meet_bad_rows(self, first: DataError, count: int = 1) -> None:
        if not self.skip_bad_rows:
            raise first
        self.skipped += count
        self.first_skipped = self.first_skipped or first

    def warn_once(self, message: str) -> None:
        if not self.is_quiet:
            self.is_quiet = True
            warnings.warn(message, stacklevel=1)

    def examples_of(
        self, parsed: core.ParsedRows, file: Path | None, first: int, unit: str = "line"
    ) -> Iterator[core.Examples]:
        """The good rows, if there are any. `first` is the number of the first that was parsed."""
        if parsed.first_fault:
            row, column, cause = parsed.first_fault
            error = data_error(file, first + row, column, cause, unit)
            self.meet_bad_rows(error, parsed.bad_rows)
        if len(parsed.examples):
            yield parsed.examples
