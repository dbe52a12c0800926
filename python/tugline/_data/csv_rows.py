"""Reads CSV through Arrow, a block at a time, and keeps count of the lines."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tugline._base.errors import DataError, data_error
from tugline._base.native import core
from tugline._data.arrow import ArrayParser
from tugline._data.blocks import MAX_ROW_BYTES, Block, blocks_of
from tugline._data.csv_layout import CsvLayout, layout_by_columns, layout_by_header
from tugline._data.files import DataFile
from tugline._data.reading import Reading, respelt

# A row that follows each block. If it does not come out as a row, the block ends within quotes.
_END_MARK = "\x02tugline\x02"


class _RaggedRow(NamedTuple):
    """A row with too many cells or too few."""

    # The row's index among all rows of its block.
    place: int
    cells: int
    text: str


class _Rows(NamedTuple):
    # The rows of the right width, including those of empty cells.
    table: pa.Table
    ragged: list[_RaggedRow]
    # The number of lines of a last row that continues in the next block.
    open_lines: int


def csv_layout(file: DataFile, head: list[str], reading: Reading) -> CsvLayout | None:
    """None for an empty file."""
    columns = reading.fields.columns
    needed = [name for name in reading.needed if name not in file.partition]
    # The job's other columns help to find the header.
    by_header = layout_by_header(head, [*needed, *dict(reading.fields.dense_widths)])
    if columns is None:
        return by_header
    # The model of a file without a header can still read a file with one.
    if by_header and len(needed) > 1 and set(needed) <= set(respelt(by_header.names, needed)):
        return by_header
    return layout_by_columns(file, head, columns, reading.unlabelled(columns))


def csv_parser(file: DataFile, layout: CsvLayout, reading: Reading) -> ArrayParser:
    """Raises a DataError if the header lacks a column."""
    try:
        line = layout.lines_before or None
        return ArrayParser(reading, file, layout.names, line, layout.separator)
    except DataError as error:
        is_foreign = set(layout.names).isdisjoint(reading.needed)
        if reading.fields.columns is None and is_foreign and not str(error).endswith("?"):
            message = f"{error}; if the file has no header, name its columns in `columns`"
            raise DataError(message, error.file, error.line, error.column) from None
        raise


def read_csv(file: DataFile, head: list[str], reading: Reading) -> Iterator[core.Examples]:
    layout = csv_layout(file, head, reading)
    if layout is None:
        return
    parser = csv_parser(file, layout, reading)
    for rows, block in _row_blocks(file, layout, reading):
        table = rows.table
        arrays = {name: _joined(table.column(place)) for name, place in parser.places.items()}
        parsed = parser.parse_arrays(arrays, len(table))
        ragged = [row for row in rows.ragged if row.text.strip(layout.separator + ' \t"')]
        if ragged or parsed.first_fault:
            error = _first_error(file, block, rows, [] if parsed.is_fatal else ragged, parsed)
            # A stray quote makes one row of many lines.
            lost = sum(row.text.count("\n") + 1 for row in ragged)
            reading.report_bad_rows(error, lost + parsed.bad_rows, parsed.is_fatal)
        if len(parsed.examples):
            yield parsed.examples


def _joined(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _row_blocks(
    file: DataFile, layout: CsvLayout, reading: Reading
) -> Iterator[tuple[_Rows, Block]]:
    blocks = blocks_of(file, reading, layout.lines_before, len(layout.names))
    block = next(blocks, None)
    while block:
        rows = _split(block.text, layout)
        yield rows, block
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
            reading.report_bad_rows(data_error(file, rest.first_line, None, cause))
            block = Block(rest.text.partition(b"\n")[2], rest.first_line + 1)


def _split(text: bytes, layout: CsvLayout) -> _Rows:
    width = len(layout.names)
    places = [str(place) for place in range(width)]
    ragged: list[_RaggedRow] = []

    def note(row: arrow_csv.InvalidRow) -> str:
        ragged.append(_RaggedRow(row.number - 1, row.actual_columns, row.text))
        return "skip"

    text += f"{_END_MARK}{layout.separator * (width - 1)}\n".encode()
    table = arrow_csv.read_csv(
        pa.BufferReader(text),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=places),
        arrow_csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            # With one column, an empty line is an empty cell.
            ignore_empty_lines=width > 1,
            invalid_row_handler=note,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(places, pa.large_binary())),
    )
    if ragged and ragged[-1].place == len(table) + len(ragged) - 1:
        last = ragged.pop().text
        return _Rows(table, ragged, last[: last.rindex(_END_MARK)].count("\n"))
    whole = len(table) - 1
    is_mark = table.column(0)[whole].as_py() == _END_MARK.encode()
    return _Rows(
        table.slice(0, whole), ragged, 0 if is_mark else _breaks(table.slice(whole))[0] - 1
    )


def _breaks(table: pa.Table) -> list[int]:
    """For each row, the line ends within its cells."""
    counts = np.zeros(len(table), np.int64)
    for column in table.columns:
        counts += pc.count_substring(column, "\n").to_numpy()
    return list(counts.tolist())


def _first_error(
    file: DataFile, block: Block, rows: _Rows, ragged: list[_RaggedRow], parsed: core.ParsedRows
) -> DataError:
    faults: list[tuple[int, str | None, str]] = []
    if ragged:
        cause = f"the row has {ragged[0].cells} cells, and should have {rows.table.num_columns}"
        hint = "; look for a stray quote" if "\n" in ragged[0].text else ""
        faults.append((ragged[0].place, None, cause + hint))
    if parsed.first_fault:
        place, column, cause = parsed.first_fault
        for ragged_row in rows.ragged:
            place += ragged_row.place <= place
        faults.append((place, column, cause))
    place, column, cause = min(faults, key=lambda fault: fault[0])
    return data_error(file, _line_of(place, block, rows), column, cause)


def _line_of(place: int, block: Block, rows: _Rows) -> int:
    """`place` counts the ragged too, and no empty lines."""
    of_ragged = {row.place: row.text.count("\n") for row in rows.ragged}
    of_others = iter(_breaks(rows.table.slice(0, place + 1)))
    lines, line = block.text.split(b"\n"), 0
    for row in range(place + 1):
        while rows.table.num_columns > 1 and not lines[line]:
            line += 1
        if row < place:
            line += 1 + (of_ragged[row] if row in of_ragged else next(of_others))
    return block.first_line + line
