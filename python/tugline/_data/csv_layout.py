"""Detects a CSV file's separator, columns and first row from its first lines."""

import csv
import re
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from tugline._base.errors import data_error
from tugline._data.files import DataFile
from tugline._data.reading import folded

# In the order of preference, where two fit equally well.
_SEPARATORS = ("\t", ",", ";", "|", "\x01", " ")
_LINES_LOOKED_AT = 60
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


class CsvLayout(NamedTuple):
    separator: str
    names: list[str]
    # Titles and the header.
    lines_before: int


class _Row(NamedTuple):
    last_line: int
    cells: list[str]


def layout_by_header(head: list[str], wanted: Sequence[str]) -> CsvLayout | None:
    """The header is the row with the most of the `wanted` names. None for an empty file."""
    best: CsvLayout | None = None
    best_score: tuple[float, ...] = ()
    spellings = set(map(folded, wanted))
    for separator in _SEPARATORS:
        rows = _rows_of(head, separator)
        widths = Counter(len(row.cells) for row in rows)
        for place, row in enumerate(rows):
            width = len(row.cells)
            found = len(spellings.intersection(map(folded, row.cells))) if spellings else 0
            # A title may hold a wanted word too, but it has fewer cells than the rows below.
            filled = sum(map(bool, row.cells)) if found else 0
            score = (found, width > 1, widths[width] / len(rows), filled)
            if score > best_score:
                best, best_score = _below_header(separator, row, rows[place + 1 :]), score
    return best


def layout_by_shape(head: list[str]) -> CsvLayout | None:
    """Without known names, the header is the first row of the usual width that is no title."""
    usual = layout_by_header(head, [])
    if usual is None:
        return None
    width, rows = len(usual.names), _rows_of(head, usual.separator)
    for place, row in enumerate(rows):
        if len(row.cells) == width and (width <= 1 or any(row.cells[1:])):
            above = rows[place - 1].cells if place else []
            if len(above) == width - 1 > 1 and any(map(NUMBER.fullmatch, row.cells)):
                return _below_header(usual.separator, rows[place - 1], rows[place:])
            return CsvLayout(usual.separator, row.cells, row.last_line)
    return usual


def _below_header(separator: str, header: _Row, rows: list[_Row]) -> CsvLayout:
    """Allows for an unnamed index column, as R and pandas write, and for a trailing separator."""
    names = header.cells
    if rows and all(len(row.cells) == len(names) + 1 for row in rows):
        if not any(row.cells[-1] for row in rows):
            names = [*names, ""]
        # Otherwise the rows are bad, as a decimal comma without quotes would make them.
        elif len(rows) > 1 and len({row.cells[0] for row in rows}) == len(rows):
            names = ["", *names]
    return CsvLayout(separator, names, header.last_line)


def layout_by_columns(
    file: DataFile, head: list[str], columns: list[str], unlabelled: list[str]
) -> CsvLayout | None:
    """For a file that need not have a header, and that may have only the `unlabelled` columns."""
    tables = {separator: _rows_of(head, separator) for separator in _SEPARATORS}
    if not any(tables.values()):
        return None
    counts = {
        (separator, width): sum(len(row.cells) == width for row in rows)
        for width in (len(columns), len(unlabelled))
        for separator, rows in tables.items()
    }
    # Under a wrong separator every row has one cell.
    is_split = any(all(len(row.cells) > 1 for row in tables[key][-3:]) for key in _SEPARATORS[:-1])
    separator, width = max(counts, key=lambda key: 0 if is_split and key[1] == 1 else counts[key])
    if not counts[separator, width] or (is_split and width == 1):
        last_rows = [rows[-1] for rows in tables.values() if rows]
        row = next((row for row in last_rows if len(row.cells) > 1), last_rows[0])
        cause = f"the row has {len(row.cells)} cells, and `columns` names {len(columns)}"
        raise data_error(file, row.last_line, None, cause)

    names = columns if width == len(columns) else unlabelled
    lines_before = 0
    for row in tables[separator]:
        if sorted(map(folded, row.cells)) == sorted(map(folded, names)):
            return CsvLayout(separator, row.cells, row.last_line)
        if not _is_title(row.cells, width):
            break
        lines_before = row.last_line
    return CsvLayout(separator, names, lines_before)


def _is_title(cells: list[str], width: int) -> bool:
    if cells[0].startswith("#"):
        return len(cells) != width
    # A spreadsheet pads a title with empty cells, and a row with one value may look the same.
    is_padded = len(cells) == width
    return width > 1 and not any(cells[1:]) and (not is_padded or " " in cells[0])


def _rows_of(head: list[str], separator: str) -> list[_Row]:
    """Returns the first rows that are not empty."""
    # The module's limit on a cell is global, so it is lifted only for this moment.
    limit = csv.field_size_limit(sys.maxsize)
    try:
        lines = (line + "\n" for line in head)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        rows = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return list(islice((row for row in rows if any(row.cells)), _LINES_LOOKED_AT))
    finally:
        csv.field_size_limit(limit)
