"""Reads columns in memory: lists, NumPy, pandas or Arrow."""

import math
from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from tugline._base.errors import DataError, data_error
from tugline._base.native import core
from tugline._data.arrow import ArrayParser
from tugline._data.reading import Reading

_BATCH_ROWS = 8192


def read_columns(columns: Mapping[str, Any], reading: Reading) -> list[core.Examples]:
    """Rows count from 0 here, as they do for the caller."""
    if isinstance(columns, pa.Table | pa.RecordBatch):
        columns = dict(zip(columns.column_names, columns.columns, strict=True))
    if not hasattr(columns, "keys"):
        kind = type(columns).__name__
        raise DataError(f"give a dict of columns, a DataFrame or an Arrow table, not a {kind}")
    keys = list(columns.keys())
    parser = ArrayParser(reading, None, [str(key) for key in keys])
    slots = set(reading.fields.slots)
    arrays = {n: _array_of(n, columns[keys[parser.places[n]]], n in slots) for n in reading.needed}
    first, rows = next((name, len(array)) for name, array in arrays.items())
    for name, array in arrays.items():
        if len(array) != rows:
            cause = f"its length is {len(array)}, and that of {first!r} is {rows}"
            raise data_error(None, None, name, cause)
    chunks: list[core.Examples] = []
    for begin in range(0, rows, _BATCH_ROWS):
        batch = {name: array.slice(begin, _BATCH_ROWS) for name, array in arrays.items()}
        parsed = parser.parse_arrays(batch, len(batch[first]))
        chunks += parser.examples_of(parsed, begin.__add__, "row")
    return chunks


def _array_of(name: str, values: Any, is_key: bool) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    # A tensor, or an array of more or fewer dimensions than one.
    if hasattr(values, "detach") or (isinstance(values, np.ndarray) and values.ndim != 1):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        cause = f"give a list with one value for each row, not {values!r:.60}"
        raise data_error(None, None, name, cause)
    try:
        array = _array_of(name, pa.array(values, from_pandas=True), is_key)
        # Arrow would take the others for dates too, and cut off their times.
        if not pa.types.is_date(array.type) or _are_only_dates(values):
            return array
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        pass
    # Values of several types, or whole numbers beyond 63 bits.
    rows = [_texts_of(cell, name, row, is_key) for row, cell in enumerate(values)]
    return pa.array(rows, pa.large_list(pa.large_binary()))


def _are_only_dates(values: Any) -> bool:
    return all(value is None or type(value) in (date, np.datetime64) for value in values)


def _texts_of(cell: Any, name: str, row: int, is_key: bool) -> list[bytes]:
    if isinstance(cell, list | tuple | set | np.ndarray):
        return [text for value in cell for text in _texts_of(value, name, row, is_key)]
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return []
    if isinstance(cell, float | np.floating):
        if math.isnan(cell):
            return []
        if is_key and abs(cell) >= 2 ** (np.finfo(type(cell)).nmant + 1):
            cause = f"{cell} is a float, which cannot hold so long an id; give an int or a str"
            raise data_error(None, row, name, cause, "row")
    if isinstance(cell, Mapping):
        raise data_error(None, row, name, "a dict is not a value; use text or numbers", "row")
    return [cell if isinstance(cell, bytes) else str(cell).encode(errors="backslashreplace")]
