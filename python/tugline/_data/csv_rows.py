"""Reads CSV through Arrow, a block at a time, and keeps count of the lines."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tugline._data.arrow import text_cells
from tugline._data.blocks import MAX_ROW_BYTES, Block, blocks_of
from tugline._data.csv_layout import CsvLayout, layout_by_columns, layout_by_header
from tugline._data.reading import Reading
from tugline._errors import DataError, data_error
from tugline._native import core

# A row that follows each block. If it does not come out as a row, the block ends within quotes.
_END_MARK = "\x02tugline\x02"


class _Misfit(NamedTuple):
    """A row with too many cells or too few."""

    # Among all rows of its block.
    place: int
    cells: int
    text: str


class _Rows(NamedTuple):
    # Those that fit, empty ones too.
    table: pa.Table
    misfits: list[_Misfit]
    # Of a last row that the block holds only a part of.
    open_lines: int


def csv_layout(path: Path, head: list[str], reading: Reading) -> CsvLayout | None:
    """None for an empty file."""
    columns, needed = reading.fields.columns, reading.needed()
    by_header = layout_by_header(head, needed)
    if columns is None:
        return by_header
    # The model of a file without a header can still read a file with one.
    if by_header and len(needed) > 1 and set(needed) <= set(by_header.names):
        return by_header
    unlabelled = [name for name in columns if name in needed or name not in reading.targets()]
    return layout_by_columns(path, head, columns, unlabelled)


def check_header(path: Path, layout: CsvLayout, reading: Reading) -> None:
    try:
        reading.check_names(layout.names, path, layout.lines_before or None)
    except DataError as error:
        is_foreign = set(layout.names).isdisjoint(reading.needed())
        if reading.fields.columns is None and is_foreign and not str(error).endswith("?"):
            message = f"{error}; if the file has no header, name its columns in `columns`"
            raise DataError(message, error.file, error.line, error.column) from None
        raise


def read_csv(path: Path, head: list[str], reading: Reading) -> Iterator[core.Examples]:
    layout = csv_layout(path, head, reading)
    if layout is None:
        return
    check_header(path, layout, reading)
    rules = reading.rules(layout.names, has_decimal_comma=layout.separator == ";")
    for rows, first_line in _row_blocks(path, layout, reading):
        cells = [text_cells(column.combine_chunks()) for column in rows.table.columns]
        parsed = core.parse_columns(cells, len(rows.table), True, rules)
        misfits = [row for row in rows.misfits if row.text.strip(layout.separator + ' \t"')]
        if misfits or parsed.first_fault:
            error = _first_error(path, first_line, rows, misfits, parsed)
            # A stray quote makes one row of many lines.
            lost = sum(row.text.count("\n") + 1 for row in misfits)
            reading.meet_bad_rows(error, lost + parsed.bad_rows)
        if len(parsed.examples):
            yield parsed.examples


def _row_blocks(path: Path, layout: CsvLayout, reading: Reading) -> Iterator[tuple[_Rows, int]]:
    """Each with the number of its first line."""
    blocks = blocks_of(path, reading, layout.lines_before)
    block = next(blocks, None)
    while block:
        rows = _split(block.text, layout)
        yield rows, block.first_line
        if not rows.open_lines:
            block = next(blocks, None)
            continue
        lines = block.text.split(b"\n")
        done = len(lines) - 1 - rows.open_lines
        rest = Block(b"\n".join(lines[done:]), block.first_line + done)
        following = next(blocks, None) if len(rest.text) <= MAX_ROW_BYTES else None
        if following:
            block = Block(rest.text + following.text, rest.first_line)
        else:
            cause = "a quote opens in this row and never closes"
            reading.meet_bad_rows(data_error(path, rest.first_line, None, cause))
            block = Block(rest.text.partition(b"\n")[2], rest.first_line + 1)


def _split(text: bytes, layout: CsvLayout) -> _Rows:
    width = len(layout.names)
    places = [str(place) for place in range(width)]
    misfits: list[_Misfit] = []

    def note(row: arrow_csv.InvalidRow) -> str:
        misfits.append(_Misfit(row.number - 1, row.actual_columns, row.text))
        return "skip"

    text += f"{_END_MARK}{layout.separator * (width - 1)}\n".encode()
    table = arrow_csv.read_csv(
        pa.BufferReader(text),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=places),
        arrow_csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=note,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(places, pa.large_binary())),
    )
    if misfits and misfits[-1].place == len(table) + len(misfits) - 1:
        last = misfits.pop().text
        return _Rows(table, misfits, last[: last.rindex(_END_MARK)].count("\n"))
    whole = len(table) - 1
    is_mark = table.column(0)[whole].as_py() == _END_MARK.encode()
    return _Rows(table.slice(0, whole), misfits, 0 if is_mark else _breaks(table.slice(whole)) - 1)


def _breaks(table: pa.Table) -> int:
    """The line ends within its cells."""
    counts = (pc.sum(pc.count_substring(column, "\n"), min_count=0) for column in table.columns)
    return sum(count.as_py() for count in counts)


def _first_error(
    path: Path, first_line: int, rows: _Rows, misfits: list[_Misfit], parsed: core.ParsedRows
) -> DataError:
    faults: list[tuple[int, str | None, str]] = []
    if misfits:
        cause = f"the row has {misfits[0].cells} cells, and should have {rows.table.num_columns}"
        hint = "; look for a stray quote" if "\n" in misfits[0].text else ""
        faults.append((misfits[0].place, None, cause + hint))
    if parsed.first_fault:
        place, column, cause = parsed.first_fault
        for misfit in rows.misfits:
            place += misfit.place <= place
        faults.append((place, column, cause))
    place, column, cause = min(faults, key=lambda fault: fault[0])
    before = [misfit.text.count("\n") for misfit in rows.misfits if misfit.place < place]
    line = first_line + place + sum(before) + _breaks(rows.table.slice(0, place - len(before)))
    return data_error(path, line, column, cause)
