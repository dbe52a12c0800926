"""Proposes the [data] table of a click-through job from the first rows of a file."""

import re
import warnings
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tugline._data.arrow import parquet_names
from tugline._data.csv_layout import layout_by_shape
from tugline._data.formats import format_of, slots_in
from tugline._data.inference import NO_LABELS, as_written, infer_fields, is_index, texts_of
from tugline._errors import ConfigError, data_error, suggestion
from tugline._job_files.data_table import DataTable, Format
from tugline._native import core

_SAMPLE_ROWS = 20_000
# In the order of preference.
_LABEL_NAMES = ("label", "click", "clicked", "is_click", "clk", "y", "target", "class", "outcome")
_YES = ("yes", "y", "t", "click", "clicked", "positive", "pos")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_NAMES_A_THING = re.compile(r"(?i:(^|[\W_])(id|key|code|zip|hash|uuid)s?$)|[a-z]I[dD]$")
# Whole numbers this long, or with a 0 in front, are codes or hashes.
_CODE = re.compile(r"[-+]?\d{8,}|0\d+")
_ENOUGH_TO_JUDGE = 50
# A few cells that are no numbers are mistakes, and do not make categories of a column.
_STRAY_SHARE = 0.02

Columns = dict[str, list[str]]


def propose(path: Path, label: str | None) -> dict[str, Any]:
    """All keys but the files. The job that it gives has passed the checks of a job's start."""
    form, head = format_of(path, as_written(DataTable(train=[str(path)])))
    if form == "libsvm":
        if label is not None:
            raise ConfigError(f"{path} is LIBSVM, whose label is first on each line; drop --label")
        return {}
    names, has_header = _names(path, form, head, label)
    table: dict[str, Any] = {} if has_header else {"columns": names}
    columns = _sample(path, table, [name for name in names if not is_index(name)])
    table["label"] = label = _label(path, columns, label, has_header)
    if positive := _positive(path, label, columns.pop(label)):
        table["positive"] = positive
    uses = {name: _use(name, values, form) for name, values in columns.items()}
    for use in ("dense", "ignore"):
        if chosen := [name for name in uses if uses[name] == use]:
            table[use] = chosen
    if multi := {name: "|" for name in uses if uses[name] == "multi"}:
        table["multi"] = multi
    infer_fields(DataTable(train=[str(path)], **table), path)
    return table


def _names(path: Path, form: Format, head: list[str], label: str | None) -> tuple[list[str], bool]:
    """And whether the file has them."""
    if form != "csv":
        return parquet_names(path) if form == "parquet" else slots_in(head), True
    layout = layout_by_shape(head)
    if layout is None:
        raise data_error(path, None, None, "the file is empty")
    if len(layout.names) < 2:
        raise data_error(path, None, None, "it has one column, and a job needs a label and more")
    is_known = label in layout.names or any(name.lower() == "label" for name in layout.names)
    if is_known or not any(map(_NUMBER.fullmatch, layout.names)):
        return layout.names, True
    return [f"c{place}" for place in range(1, len(layout.names) + 1)], False


def _sample(path: Path, table: dict[str, Any], names: list[str]) -> Columns:
    """The values that are not missing."""
    fields = as_written(DataTable(train=[str(path)], **table))
    texts = islice(chain.from_iterable(texts_of(path, fields, names)), _SAMPLE_ROWS)
    rows = [cells for text in texts if len(cells := text.split("\x1f")) == len(names)]
    if not rows:
        raise data_error(path, None, None, "it has no rows that can be read")
    return {
        name: [cell for row in rows if (cell := row[place].strip()).lower() not in NO_LABELS]
        for place, name in enumerate(names)
    }


def _classes(values: list[str]) -> Counter[str]:
    return Counter(map(core.canonical_label, values))


def _label(path: Path, columns: Columns, given: str | None, has_header: bool) -> str:
    if given is not None:
        if given not in columns:
            hint = suggestion(given, columns) or f"; the columns are {', '.join(columns):.300}"
            raise data_error(path, None, given, "there is no such column" + hint)
        return given
    by_name = {name.lower(): name for name in columns}
    binary = [name for name, values in columns.items() if len(_classes(values)) == 2]
    for name in (by_name[word] for word in _LABEL_NAMES if word in by_name):
        # The start of a sorted file may hold one class.
        if name in binary or len(_classes(columns[name])) == 1:
            return name
    if len(binary) == 1:
        return binary[0]
    hint = "" if has_header else ", by its place: c1, c2 and so on"
    found = f"{', '.join(map(repr, binary)):.300} each have" if binary else "no column has"
    raise ConfigError(f"{path}: {found} two values; name the one to predict with --label{hint}")


def _positive(path: Path, label: str, values: list[str]) -> list[str]:
    """None for the labels that a job knows by itself."""
    classes = _classes(values)
    if set(classes) <= {"0", "1", "true", "false"}:
        return []
    if len(classes) != 2:
        shown = ", ".join(repr(text) for text, _ in classes.most_common(5))
        cause = f"a label needs two values, and its first rows have {len(classes)}: {shown}"
        raise data_error(path, None, label, cause)
    if all(map(_NUMBER.fullmatch, classes)):
        return [max(classes, key=lambda text: float(text.replace(",", ".")))]
    # Or else the rarer, as clicks are.
    return [min(classes, key=lambda text: (text.lower() not in _YES, classes[text], text))]


def _use(name: str, values: list[str], form: Format) -> str:
    # Outside CSV a list's items are joined by spaces.
    words = values if form == "csv" else [word for value in values for word in value.split()]
    strays = [word for word in words if not _NUMBER.fullmatch(word)]
    are_numbers = len(strays) < _STRAY_SHARE * len(words)
    are_whole = are_numbers and all(re.fullmatch(r"[-+]?\d{1,99}", word) for word in words)
    are_single = len(words) == len(values)
    are_codes = bool(_NAMES_A_THING.search(name)) or (
        are_whole and (form == "slots" or not are_single or any(map(_CODE.fullmatch, words)))
    )
    is_unique = len(values) >= _ENOUGH_TO_JUDGE and len(set(values)) > 0.95 * len(values)
    if are_numbers and not are_codes and not (are_whole and is_unique and _counts_up(words)):
        if strays:
            warnings.warn(
                f"column {name!r} is taken for numbers, but also holds {strays[0]!r:.60}; mend "
                "that, set `skip_bad_rows`, or take the column out of `dense`",
                stacklevel=1,
            )
        return "dense"
    if any("|" in value for value in values):
        return "multi"
    return "ignore" if is_unique and are_single else "sparse"


def _counts_up(numbers: list[str]) -> bool:
    return int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1
