"""Reads Parquet files and columns in memory, both as Arrow arrays."""

import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tugline._data.blocks import opened
from tugline._data.reading import Reading
from tugline._errors import DataError, data_error
from tugline._native import core

_BATCH_ROWS = 8192


class Cells(NamedTuple):
    """An `ArrowColumn` of runtime/data/arrow_columns.h."""

    lists: NDArray[np.int64] | None = None
    offsets: NDArray[np.int64] | None = None
    text: NDArray[np.uint8] | None = None
    floats: NDArray[np.float64] | None = None
    is_single: bool = False


def text_cells(array: pa.Array) -> Cells:
    """Of large strings or binaries without nulls."""
    if len(array) == 0:
        return Cells(offsets=np.zeros(1, np.int64))
    _, offsets, text = array.buffers()
    return Cells(
        offsets=np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8),
        text=np.frombuffer(text or b"", np.uint8),
    )


def parquet_names(path: Path) -> list[str]:
    with _parquet(path) as file:
        return list(file.schema_arrow.names)


def read_parquet(path: Path, reading: Reading) -> Iterator[core.Examples]:
    with _parquet(path) as file:
        reading.check_names(file.schema_arrow.names, path)
        names, done = reading.needed(), 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
            reading.fraction = (done + len(batch)) / max(1, file.metadata.num_rows)
            yield from _examples_of([batch.column(name) for name in names], path, done + 1, reading)
            done += len(batch)


def read_columns(columns: Mapping[str, Any], reading: Reading) -> list[core.Examples]:
    """Rows count from 0 here, as they do for the caller."""
    if isinstance(columns, pa.Table | pa.RecordBatch):
        columns = dict(zip(columns.column_names, columns.columns, strict=True))
    if not hasattr(columns, "keys"):
        kind = type(columns).__name__
        raise DataError(f"give a dict of columns, a DataFrame or an Arrow table, not a {kind}")
    keys = list(columns.keys())
    given = [str(key) for key in keys]
    reading.check_names(given, None)
    names = reading.needed()
    arrays = [_array_of(name, columns[keys[given.index(name)]], reading) for name in names]
    for name, array in zip(names, arrays, strict=True):
        if len(array) != len(arrays[0]):
            cause = f"its length is {len(array)}, and that of {names[0]!r} is {len(arrays[0])}"
            raise data_error(None, None, name, cause)
    chunks: list[core.Examples] = []
    for first in range(0, len(arrays[0]), _BATCH_ROWS):
        batch = [array.slice(first, _BATCH_ROWS) for array in arrays]
        chunks += _examples_of(batch, None, first, reading)
    return chunks


@contextmanager
def _parquet(path: Path) -> Iterator[pq.ParquetFile]:
    with opened(path) as file, ExitStack() as stack:
        source = file.raw
        if file.content is not file.raw:
            # Parquet is read from its end, which gzip cannot do.
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file.content, source)
        try:
            # Without a buffer size, Arrow holds whole row groups.
            yield pq.ParquetFile(source, buffer_size=1 << 18, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise data_error(path, None, None, f"cannot read it as Parquet: {error}") from None


def _examples_of(
    arrays: list[pa.Array], path: Path | None, first_row: int, reading: Reading
) -> Iterator[core.Examples]:
    names, cells = reading.needed(), []
    for name, array in zip(names, arrays, strict=True):
        try:
            cells.append(_cells_of(array))
        except pa.ArrowException:
            cause = f"values of the type {array.type} cannot be read; use text, numbers or lists"
            raise data_error(path, None, name, cause) from None
    parsed = core.parse_columns(cells, len(arrays[0]), False, reading.rules(names))
    return reading.examples_of(parsed, path, first_row, "row")


def _cells_of(array: pa.Array) -> Cells:
    if not isinstance(
        array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
    ) or pa.types.is_map(array.type):
        return _flat_cells(array)
    lists = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=lists[1:])
    return _flat_cells(array.flatten())._replace(lists=lists)


def _flat_cells(array: pa.Array) -> Cells:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_floating(array.type):
        floats = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return Cells(floats=floats, is_single=array.type != pa.float64())
    try:
        text = array.cast(pa.large_binary())
    except pa.ArrowNotImplementedError:
        text = array.cast(pa.large_string())
    return text_cells(text.fill_null("") if text.null_count else text)


def _array_of(name: str, values: Any, reading: Reading) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    # A tensor, or an array of more or fewer dimensions than one.
    if hasattr(values, "detach") or (isinstance(values, np.ndarray) and values.ndim != 1):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        cause = f"give a list with one value for each row, not {values!r:.60}"
        raise data_error(None, None, name, cause)
    try:
        return _array_of(name, pa.array(values, from_pandas=True), reading)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        # Values of several types, or whole numbers beyond 63 bits.
        is_key = name in reading.fields.slots
        rows = [_texts_of(cell, name, row, is_key) for row, cell in enumerate(values)]
        return pa.array(rows, pa.large_list(pa.large_binary()))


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
