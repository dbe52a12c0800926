"""Tells a file's format and reads it. The three formats of plain words are read here."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tugline._data.arrow import read_parquet
from tugline._data.blocks import blocks_of, head_of, opened
from tugline._data.csv_rows import read_csv
from tugline._data.reading import LIBSVM_SLOT, PADDED_FORMATS, Fields, Reading
from tugline._errors import data_error
from tugline._job_files.data_table import Format
from tugline._native import core

_LIBSVM_LINE = re.compile(r"([^\s:,;]+|\d+:\S+)(\s+qid:\S+)?(\s+\d+:[^\s:,;]+)+(\s+#.*)?")
_SLOTS_LINE = re.compile(r"[^\s:,;]+:\S*(\s+[^\s:,;]+:\S*)*")
_PARSERS = {
    "libsvm": core.parse_libsvm,
    "multislot": core.parse_multislot,
    "slots": core.parse_slots,
}


def format_of(path: Path, fields: Fields) -> tuple[Format, list[str]]:
    """And the first lines, if it is text."""
    with opened(path) as file:
        if file.content.read(4) == b"PAR1":
            return "parquet", []
    if ".parquet" in path.suffixes[-2:]:
        raise data_error(path, None, None, "it does not begin as a Parquet file does")
    head = head_of(path)
    if fields.format not in (None, "parquet"):
        return fields.format or "csv", head
    if {".csv", ".tsv"}.intersection(path.suffixes[-2:]):
        return "csv", head
    lines = _sample_lines(head)

    def most(matches: Iterator[object]) -> bool:
        return sum(map(bool, matches)) * 2 > len(lines)

    # Without its labels, LIBSVM looks like slot:value text.
    labelled = (line for line in lines if LIBSVM_SLOT in fields.slots or ":" not in line.split()[0])
    if not fields.zero_is_padding and most(map(_LIBSVM_LINE.fullmatch, labelled)):
        return "libsvm", head
    if most(map(_SLOTS_LINE.fullmatch, lines)):
        return "slots", head
    if fields.columns and most(
        _groups_in(line) >= max(2, len(fields.columns) - 2) for line in lines
    ):
        return "multislot", head
    return "csv", head


def slots_in(head: list[str]) -> list[str]:
    """The names in lines of slot:value text."""
    text = " " + " ".join(line for line in head if not line.lstrip().startswith("#"))
    return list(dict.fromkeys(re.findall(r"[\x00- ]([^\x00- :]+):", text)))


def read_file(path: Path, reading: Reading) -> Iterator[core.Examples]:
    form, head = format_of(path, reading.fields)
    if form == "parquet":
        return read_parquet(path, reading)
    if form == "csv":
        return read_csv(path, head, reading)
    return _read_words(path, form, head, reading)


def _read_words(
    path: Path, form: Format, head: list[str], reading: Reading
) -> Iterator[core.Examples]:
    fields = reading.fields
    names = _names_of(path, form, head, reading)
    rules = reading.rules(names, zero_is_padding=form in PADDED_FORMATS, absent_is_zero=True)
    hint = "; to use it or to silence this, list it in `sparse` or `ignore`" * (form == "slots")
    for block in blocks_of(path, reading):
        parsed = _PARSERS[form](block.text, rules)
        yield from reading.examples_of(parsed, path, block.first_line)
        if parsed.first_warning and (form == "libsvm" or fields.has_inferred_slots):
            row, column, text = parsed.first_warning
            reading.warn_once(str(data_error(path, block.first_line + row, column, text + hint)))


def _names_of(path: Path, form: Format, head: list[str], reading: Reading) -> list[str]:
    """The columns that the parser of `form` expects, in its order."""
    fields, needed = reading.fields, reading.needed()
    if form == "multislot":
        names = fields.columns or []
        unlabelled = [name for name in names if name in needed or name not in reading.targets()]
        groups = Counter(map(_groups_in, _sample_lines(head)))
        names = unlabelled if groups[len(unlabelled)] > groups[len(names)] else names
        reading.check_names(names, path)
        return names
    if form == "libsvm":
        indices = [name for name in needed if name.isdigit() or name == "qid"]
        reading.check_names([fields.label, LIBSVM_SLOT, *indices], path)
    elif reading.keep and (found := slots_in(head)):
        # A feature may be absent, but a column that is only kept and never seen is misspelt.
        used = [*fields.slots, *dict(fields.dense_widths), *reading.targets()]
        reading.check_names(list(dict.fromkeys([*found, *used])), path)
    known = [*needed, *reading.targets(), *fields.ignore, *filter(None, [fields.id])]
    return list(dict.fromkeys([fields.label, LIBSVM_SLOT, *known] if form == "libsvm" else known))


def _sample_lines(head: list[str]) -> list[str]:
    lines = (line.strip() for line in head[:100])
    return [line for line in lines if line and not line.startswith("#")]


def _groups_in(line: str) -> int:
    """How many slots it has as a line of MultiSlot; 0 if it is none."""
    words, place, groups = line.split(), 0, 0
    while place < len(words) and re.fullmatch("[1-9][0-9]{0,8}", words[place]):
        place += 1 + int(words[place])
        groups += 1
    return groups if place == len(words) else 0
