"""Runs a parser of runtime/data over the blocks of one file, in that file's notation."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tugline._base.errors import data_error
from tugline._base.native import core
from tugline._data.fields import Fields
from tugline._data.files import DataFile
from tugline._data.notation import Signs, date_order
from tugline._data.reading import ITEM_SEPARATOR, Reading

_AMBIGUOUS = [place for place, name in enumerate(Signs._fields) if name.startswith("ambiguous")]


class Parser:
    """`names` are the columns of a block. `copies` follow them, and are only kept."""

    def __init__(
        self,
        reading: Reading,
        file: DataFile | None,
        names: Sequence[str],
        copies: Sequence[str] = (),
        has_semicolons: bool = False,
        **options: bool,
    ) -> None:
        self.reading, self.file, self.names = reading, file, list(names)
        self._has_semicolons = has_semicolons
        columns = _column_rules(reading, self.names)
        self._is_number = np.array([c["dense_width"] or c["is_weight"] for c in columns], bool)
        places = {name: place for place, name in enumerate([*names, *copies])}
        fields = reading.fields
        rules = {
            "columns": columns + [_NO_USE | {"name": name} for name in copies],
            "kept": [places[name] for name in reading.keep],
            "positive": _as_compared(fields, fields.positive),
            "negative": _as_compared(fields, fields.negative),
            "missing": _as_compared(fields, fields.missing),
            "item_separator": ITEM_SEPARATOR if reading.sampling else " ",
            "zero_is_padding": fields.zero_is_padding,
            "absent_is_zero": False,
        }
        self._rules = core.RowRules(rules | options)
        self._signs = np.zeros((len(names), len(Signs._fields)), np.int64)
        # The notation of each column that does not have the default one, by index.
        self._notations: dict[int, tuple[str, str]] = {}

    def trust_points(self, place: int) -> None:
        """Records that a column's format guarantees decimal points."""
        self._signs[place, Signs._fields.index("points")] += 1

    def parse(self, parse: Callable[[core.RowRules], core.ParsedRows]) -> core.ParsedRows:
        parsed = parse(self._rules)
        before, self._signs = self._signs, self._signs + parsed.signs[: len(self.names)]
        if sampling := self.reading.sampling:
            sampling.has_semicolons = self._has_semicolons
            sampling.signs = dict(
                zip(self.names, map(Signs._make, self._signs.tolist()), strict=True)
            )
        ambiguous = np.flatnonzero(self._signs[:, _AMBIGUOUS].any(axis=1)).tolist()
        if not ambiguous:
            return parsed
        of_file = Signs(*self._signs[self._is_number].sum(axis=0)).shown_decimal
        changes = [
            self._update_notation(place, Signs(*before[place]), of_file) for place in ambiguous
        ]
        return parse(self._rules) if any(changes) else parsed

    def examples_of(
        self, parsed: core.ParsedRows, place_of: Callable[[int], int], unit: str = "line"
    ) -> Iterator[core.Examples]:
        """The good rows, if there are any. `place_of` gives the line of a row that was parsed."""
        if parsed.first_fault:
            row, column, cause = parsed.first_fault
            error = data_error(self.file, place_of(row), column, cause, unit)
            self.reading.report_bad_rows(error, parsed.bad_rows, parsed.is_fatal)
        if len(parsed.examples):
            yield parsed.examples

    def _update_notation(self, place: int, before: Signs, of_file: str) -> bool:
        """Chooses the column's notation, and returns whether it has changed."""
        name, signs, fields = self.names[place], Signs(*self._signs[place]), self.reading.fields
        old = self._notations.get(place, (".", ""))
        order = date_order(signs, fields.date_order or "", fields.date_orders.get(name, ""))
        new = self._notations[place] = self._decimal(place, signs, of_file), order
        if new == old:
            return False
        self._rules.set_notation(place, *new)
        late = "its first {} could be read in two ways, and later ones show another; set `{}`"
        if before.ambiguous_dates and new[1] != old[1]:
            self.reading.warn_once(
                data_error(self.file, None, name, late.format("dates", "date_order"))
            )
        if before.ambiguous_numbers and new[0] != old[0]:
            error = data_error(self.file, None, name, late.format("numbers", "decimal"))
            if self._is_number[place] and not self.reading.sampling:
                raise error
            self.reading.warn_once(error)
        return True

    def _decimal(self, place: int, signs: Signs, of_file: str) -> str:
        fields = self.reading.fields
        if not signs.ambiguous_numbers:
            return "."
        if fields.is_literal and not fields.decimal:
            # Models with literal keys were trained without thousands separators.
            return signs.ambiguous_mark if self._has_semicolons and signs.ambiguous_mark else "."
        mark, _ = fields.decimal_mark(self.names[place], signs, of_file, self._has_semicolons)
        return mark or ("" if self._is_number[place] and not self.reading.sampling else ".")


def normalized(text: bytes) -> bytes:
    """In Unicode's form NFKC, which all other forms lead to. Bytes that are not UTF-8 stay."""
    if text.isascii():
        return text
    decoded = text.decode(errors="surrogateescape")
    return unicodedata.normalize("NFKC", decoded).encode(errors="surrogateescape")


def _as_compared(fields: Fields, words: Iterable[str]) -> list[str]:
    return [word if fields.is_literal else normalized(word.encode()).decode() for word in words]


_NO_USE = {
    "is_label": False,
    "is_weight": False,
    "slot": -1,
    "dense_width": 0,
    "dense_at": 0,
    "separator": "",
    "key_rule": core.KeyRule.LITERAL,
}


def _column_rules(reading: Reading, names: list[str]) -> list[dict[str, Any]]:
    """A `ColumnRule` of runtime/data/row_builder.h for each."""
    fields = reading.fields
    widths = dict(fields.dense_widths)
    starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
    separators = dict(zip(fields.multi, _as_compared(fields, fields.multi.values()), strict=True))
    slots = {name: place for place, name in enumerate(fields.slots)}
    return [
        {
            "name": name,
            "is_label": reading.labelled and name == fields.label,
            "is_weight": reading.labelled and name == fields.weight,
            "slot": slots.get(name, -1),
            "dense_width": widths.get(name, 0),
            "dense_at": starts.get(name, 0),
            "separator": separators.get(name, ""),
            "key_rule": key_rule,
        }
        for name, key_rule in zip(names, fields.key_rules(names), strict=True)
    ]
