"""Turns Arrow arrays into examples, for CSV, Parquet, JSON Lines and columns in memory."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tugline._base.errors import data_error
from tugline._base.native import core
from tugline._data.files import DataFile
from tugline._data.parser import Parser, normalized
from tugline._data.reading import Reading


class Cells(NamedTuple):
    """An `ArrowColumn` of runtime/data/arrow_columns.h."""

    lists: NDArray[np.int64] | None = None
    offsets: NDArray[np.int64] | None = None
    text: NDArray[np.uint8] | None = None
    floats: NDArray[np.float64] | None = None
    is_single: bool = False


class ArrayParser(Parser):
    """Parses a file that has the columns `names`, and those of its partition."""

    def __init__(
        self,
        reading: Reading,
        file: DataFile | None,
        names: Sequence[str],
        header_line: int | None = None,
        separator: str = "",
    ) -> None:
        own = set(names)
        constants = {k: v for k, v in file.partition.items() if k not in own} if file else {}
        spelt = reading.checked_names([*names, *constants], file, header_line)
        needed = set(reading.needed)
        # Where each needed column is in the file.
        self.places = {n: place for place, n in enumerate(spelt[: len(names)]) if n in needed}
        self._constants = dict(zip(spelt[len(names) :], constants.values(), strict=True))
        self._is_csv = bool(separator)
        super().__init__(reading, file, reading.used, reading.keep, separator == ";")

    def parse_arrays(self, arrays: Mapping[str, pa.Array], rows: int) -> core.ParsedRows:
        """Parses one batch of arrays, which are keyed by the names in `places`."""
        cells = {}
        for name in self.reading.needed:
            array = arrays[name] if name in arrays else self._constant(name, arrays, rows)
            try:
                cells[name] = _cells_of(array)
            except pa.ArrowException:
                cause = (
                    f"values of the type {array.type} cannot be read; use text, numbers or lists"
                )
                raise data_error(self.file, None, name, cause) from None
        columns = [cells[name] for name in self.names]
        if not self.reading.fields.is_literal:
            columns = list(map(_normalized, columns))
        for place, name in enumerate(self.names):
            if name in arrays and pa.types.is_decimal(arrays[name].type):
                self.trust_points(place)
        columns += [cells[name] for name in self.reading.keep]
        return self.parse(lambda rules: core.parse_columns(columns, rows, self._is_csv, rules))

    def _constant(self, name: str, arrays: Mapping[str, pa.Array], rows: int) -> pa.Array:
        column = pa.repeat(self._constants[name], rows)
        if not (self._is_csv and self.reading.labelled and arrays):
            return column
        # A row of empty cells must stay empty, so that it is skipped.
        filled = [pc.binary_length(array).to_numpy() > 0 for array in arrays.values()]
        return column.take(pa.array(np.zeros(rows, np.int8), mask=~np.any(filled, axis=0)))


def _text_cells(array: pa.Array) -> Cells:
    """Views an array of large strings or binaries that has no nulls."""
    if len(array) == 0:
        return Cells(offsets=np.zeros(1, np.int64))
    _, offsets, text = array.buffers()
    return Cells(
        offsets=np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8),
        text=np.frombuffer(text or b"", np.uint8),
    )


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
    if array.type != pa.large_binary():
        try:
            array = array.cast(pa.large_binary())
        except pa.ArrowNotImplementedError:
            array = array.cast(pa.large_string())
    return _text_cells(array.fill_null("") if array.null_count else array)


def _normalized(cells: Cells) -> Cells:
    if cells.text is None or cells.offsets is None:
        return cells
    bounds = cells.offsets - cells.offsets[0]
    text = cells.text[cells.offsets[0] : cells.offsets[-1]].tobytes()
    if normalized(text) == text:
        return cells
    values = [normalized(text[begin:end]) for begin, end in pairwise(bounds.tolist())]
    return _text_cells(pa.array(values, pa.large_binary()))._replace(lists=cells.lists)
