"""Detects a file's format, and hands the file to its reader."""

import re
from collections.abc import Iterator

from tugline._base.errors import data_error
from tugline._base.native import core
from tugline._data.blocks import head_of
from tugline._data.csv_rows import read_csv
from tugline._data.data_table import Format
from tugline._data.fields import LIBSVM_SLOT, Fields
from tugline._data.files import DataFile, opened
from tugline._data.json_lines import read_json_lines, record_in
from tugline._data.parquet import read_parquet
from tugline._data.reading import Reading
from tugline._data.words import groups_in, read_words, sample_lines

_LIBSVM_LINE = re.compile(r"([^\s:,;]+|\d+:\S+)(\s+qid:\S+)?(\s+\d+:[^\s:,;]+)+(\s+#.*)?")
_LIBFFM_LINE = re.compile(r"([^\s:,;]+|\d+:\d+:[^\s:,;]+)(\s+\d+:\d+:[^\s:,;]+)+")
_SLOTS_LINE = re.compile(r"[^\s:,;]+:\S*(\s+[^\s:,;]+:\S*)*")


def format_of(file: DataFile, fields: Fields) -> tuple[Format, list[str]]:
    """Returns the file's format and, if it is text, its first lines."""
    with opened(file) as streams:
        if streams.content.read(4) == b"PAR1":
            return "parquet", []
    if ".parquet" in file.suffixes and file.size:
        raise data_error(file, None, None, "it does not begin as a Parquet file does")
    head = head_of(file)
    if fields.format not in (None, "parquet"):
        return fields.format or "csv", head
    if {".csv", ".tsv"}.intersection(file.suffixes):
        return "csv", head
    lines = sample_lines(head)

    def most(matches: Iterator[object]) -> bool:
        return sum(map(bool, matches)) * 2 > len(lines)

    if most(record_in(line) is not None for line in lines):
        return "jsonl", head
    if lines and lines[0][0] in "[{" and {".json", ".jsonl", ".ndjson"}.intersection(file.suffixes):
        raise data_error(file, 1, None, "this is not JSON Lines; write one object on each line")
    if not fields.zero_is_padding:
        if most(map(_LIBFFM_LINE.fullmatch, lines)):
            return "libffm", head
        # Without its labels, LIBSVM looks like slot:value text.
        labelled = (n for n in lines if LIBSVM_SLOT in fields.slots or ":" not in n.split()[0])
        if most(map(_LIBSVM_LINE.fullmatch, labelled)):
            return "libsvm", head
    if most(map(_SLOTS_LINE.fullmatch, lines)):
        return "slots", head
    if fields.columns and most(groups_in(n) >= max(2, len(fields.columns) - 2) for n in lines):
        return "multislot", head
    return "csv", head


def read_file(file: DataFile, reading: Reading) -> Iterator[core.Examples]:
    form, head = format_of(file, reading.fields)
    if form == "parquet":
        return read_parquet(file, reading)
    if form == "csv":
        return read_csv(file, head, reading)
    if form == "jsonl":
        return read_json_lines(file, head, reading)
    return read_words(file, form, head, reading)
