"""Reads JSON Lines. Arrow's reader would round long ids, and cannot name a bad line."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from tugline._base.errors import data_error
from tugline._base.native import core
from tugline._data.arrow import ArrayParser
from tugline._data.blocks import Block, blocks_of
from tugline._data.files import DataFile
from tugline._data.reading import Reading, respelt


class _Fraction(str):
    """The text of a number that is known to have a decimal point."""


_DECODER = json.JSONDecoder(parse_int=str, parse_float=_Fraction, parse_constant=lambda _: None)

Record = dict[str, Any]


def json_names(head: list[str]) -> list[str]:
    """The keys of the first lines."""
    return list(dict.fromkeys(key for line in head for key in record_in(line) or ()))


def read_json_lines(file: DataFile, head: list[str], reading: Reading) -> Iterator[core.Examples]:
    found = json_names(head)
    names = [*found, *file.partition]
    keys = dict(zip(respelt(names, reading.needed), names, strict=True))
    # A record leaves out what it lacks, so a key may first appear anywhere.
    unseen = [name for name in reading.needed if name not in keys]
    parser = ArrayParser(reading, file, [*found, *unseen])
    keys = {name: keys.get(name, name) for name in parser.places}
    for block in blocks_of(file, reading, columns=len(keys)):
        lines, records = _records(file, block, reading)
        columns = {name: [record.get(key) for record in records] for name, key in keys.items()}
        for place, name in enumerate(parser.names):
            if {_Fraction, list}.intersection(map(type, columns.get(name, ()))):
                parser.trust_points(place)
        arrays = {name: _array(values) for name, values in columns.items()}
        unseen = [name for name in unseen if not any(name in record for record in records)]
        yield from parser.examples_of(parser.parse_arrays(arrays, len(lines)), lines.__getitem__)
    if unseen and found:
        reading.warn_once(data_error(file, None, unseen[0], "no line has this key"))


def _records(file: DataFile, block: Block, reading: Reading) -> tuple[list[int], list[Record]]:
    """Returns the block's line numbers and records."""
    lines, records = [], []
    for number, line in enumerate(block.text.decode().split("\n"), block.first_line):
        if (record := record_in(line)) is not None:
            lines.append(number)
            records.append(record)
        elif line.strip():
            reading.report_bad_rows(data_error(file, number, None, "the line is not a JSON object"))
    return lines, records


def record_in(line: str) -> Record | None:
    try:
        record = _DECODER.decode(line)
        if not isinstance(record, dict):
            return None
        return dict(_flat(record.items(), "")) if "{" in line.lstrip()[1:] else record
    except (ValueError, RecursionError):
        return None


def _flat(items: Iterable[tuple[str, Any]], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in items:
        if isinstance(value, dict):
            yield from _flat(value.items(), f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values, pa.large_string())
    except (pa.ArrowException, UnicodeError):
        # Lists, booleans, or half of a surrogate pair.
        return pa.array([list(_texts(value)) for value in values], pa.large_list(pa.large_binary()))


def _texts(value: Any) -> Iterator[bytes]:
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield (value if isinstance(value, str) else json.dumps(value)).encode(errors="replace")
