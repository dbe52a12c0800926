"""Completes a job's [data] table from the beginning of its first file."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tugline._data.arrow import parquet_names
from tugline._data.csv_rows import check_header, csv_layout
from tugline._data.formats import format_of, read_file, slots_in
from tugline._data.reading import LIBSVM_SLOT, PADDED_FORMATS, Fields, Reading
from tugline._errors import ConfigError, data_error, suggestion
from tugline._job_files.data_table import MAX_SLOTS, DataTable, Format
from tugline._native import core

# Of about a megabyte of text each.
_SAMPLE_CHUNKS = 4
_DISTINCT_SHARE = 0.95
_DISTINCT_MIN_VALUES = 200
NO_LABELS = {"", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}


def infer_fields(table: DataTable, path: Path) -> Fields:
    fields = as_written(table)
    form, head = format_of(path, fields)
    if form != "parquet" and not any(line.strip() for line in head):
        raise data_error(path, None, None, "the file is empty")
    if table.label is None and form != "libsvm":
        raise ConfigError(
            "[data]: the key 'label' is missing; name the column, as in label = \"y\""
        )
    if table.columns is None and form == "multislot":
        raise ConfigError("[data]: MultiSlot files do not name their slots; list them in `columns`")

    slots = _slots_of(table, form, _names_in(path, form, head, table, fields))
    if len(slots) > MAX_SLOTS:
        raise ConfigError(
            f"[data]: {path} has {len(slots):,} slots, and the limit is {MAX_SLOTS:,}; choose some "
            "with `sparse`"
        )
    fields = _with(fields, slots=slots, zero_is_padding=form in PADDED_FORMATS)
    if not slots and not table.dense:
        raise ConfigError(f"[data]: no column of {path} is left to learn from")
    for name in table.multi:
        if name not in [*slots, *table.dense, *table.ignore]:
            hint = suggestion(name, slots)
            raise ConfigError(f"[data]: `multi` names {name!r}, which is not a feature{hint}")
    fields = _with(fields, dense_widths=_dense_widths(path, form, fields))
    fields = _with(fields, **_labels(path, form, table, fields))
    _warn_of_distinct_slots(path, fields)
    return fields


def as_written(table: DataTable) -> Fields:
    return Fields(
        format=table.format,
        columns=table.columns,
        label="label" if table.label is None else table.label,
        positive=[],
        negative=[],
        weight=table.weight,
        id=table.id,
        slots=table.sparse or [],
        dense_widths=[(name, 1) for name in table.dense],
        multi=table.multi,
        ignore=table.ignore,
        zero_is_padding=False,
        has_inferred_slots=table.sparse is None,
    )


def _with(fields: Fields, **changes: Any) -> Fields:
    return fields.model_copy(update=changes)


def _names_in(
    path: Path, form: Format, head: list[str], table: DataTable, fields: Fields
) -> list[str]:
    """The file's columns, once it is checked that those of `table` are among them."""
    reading = Reading(fields, labelled=True, keep=[] if table.id is None else [table.id])
    if form == "libsvm":
        return []
    if form == "slots":
        names = slots_in(head)
        Reading(_with(fields, slots=[], dense_widths=[]), labelled=True).check_names(names, path)
        # A slot may be rare.
        for name in reading.needed():
            if name not in names:
                hint = suggestion(name, names)
                warnings.warn(f"{path}: its first lines have no slot {name!r}{hint}", stacklevel=1)
        return names
    if form == "csv":
        layout = csv_layout(path, head, reading)
        if layout is None:
            raise data_error(path, None, None, "the file is empty")
        check_header(path, layout, reading)
        names = layout.names
    else:
        names = parquet_names(path) if form == "parquet" else table.columns or []
        reading.check_names(names, path)
    for name in table.ignore:
        # It matters, because a misspelt name would leave the column in.
        if name not in names and not is_index(name):
            cause = "`ignore` names it, but there is no such column" + suggestion(name, names)
            raise data_error(path, None, name, cause)
    return names


def is_index(name: str) -> bool:
    """Whether it is how pandas writes its row numbers."""
    return re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name) is not None


def _slots_of(table: DataTable, form: Format, names: list[str]) -> list[str]:
    if form == "libsvm":
        return list(dict.fromkeys([*(table.sparse or []), LIBSVM_SLOT]))
    if table.sparse is not None:
        return table.sparse
    taken = {table.label, table.weight, table.id, *table.dense, *table.ignore}

    def natural(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

    # Sorted, so that the model does not depend on the order of the file's columns.
    return sorted({name for name in names if name not in taken and not is_index(name)}, key=natural)


def texts_of(path: Path, fields: Fields, names: Sequence[str]) -> Iterator[list[str]]:
    """For each chunk, the raw text of these columns, joined as `Examples.ids` are."""
    # The slots stay, because they help to find the header.
    reading = Reading(
        _with(fields, dense_widths=[(name, 0) for name, _ in fields.dense_widths]),
        labelled=False,
        keep=names,
        skip_bad_rows=True,
        is_quiet=True,
    )
    return (examples.ids for examples in read_file(path, reading))


def _dense_widths(path: Path, form: Format, fields: Fields) -> list[tuple[str, int]]:
    """For each dense column, the most common count of numbers."""
    widths = dict(fields.dense_widths)
    names = [name for name in widths if name in fields.multi or form not in ("csv", "libsvm")]
    if names:
        rows = [row.split("\x1f") for row in next(texts_of(path, fields, names), [])[:2000]]
        for place, name in enumerate(names):
            separator = fields.multi.get(name, " ")
            counts = Counter(row[place].count(separator) + 1 for row in rows if row[place])
            widths[name] = counts.most_common(1)[0][0] if counts else 1
    return list(widths.items())


def _labels(path: Path, form: Format, table: DataTable, fields: Fields) -> dict[str, list[str]]:
    def texts(labels: Sequence[object]) -> list[str]:
        return list(dict.fromkeys(core.canonical_label(str(label)) for label in labels))

    positive, negative = texts(table.positive or []), texts(table.negative or [])
    for label in positive:
        if label in negative:
            raise ConfigError(f"[data]: the label {label!r} is in both `positive` and `negative`")
    if positive and not negative:
        negative = _commonest_other_label(path, fields, positive)
    zeros = ["0", "false", "-1"] if form == "libsvm" else ["0", "false"]
    return {
        "positive": positive or [label for label in ("1", "true") if label not in negative],
        "negative": negative or [label for label in zeros if label not in positive],
    }


def _commonest_other_label(path: Path, fields: Fields, positive: list[str]) -> list[str]:
    """Only one is taken for the negative, so that a third value is still an error."""
    for labels in texts_of(path, fields, [fields.label]):
        for text, _ in Counter(labels).most_common():
            label = core.canonical_label(text)
            if label not in positive and label.lower() not in NO_LABELS:
                return [label]
    return []


def _warn_of_distinct_slots(path: Path, fields: Fields) -> None:
    reading = Reading(fields, labelled=False, skip_bad_rows=True, is_quiet=True)
    chunks = list(islice(read_file(path, reading), _SAMPLE_CHUNKS))
    if not chunks or not fields.slots:
        return
    keys = np.concatenate([chunk.keys for chunk in chunks])
    sizes = np.concatenate([np.diff(chunk.offsets) for chunk in chunks])
    places = np.arange(len(fields.slots), dtype=np.int32)
    slots = np.repeat(np.tile(places, len(sizes) // len(places)), sizes)
    for place, name in enumerate(fields.slots):
        values = np.sort(keys[slots == place])
        distinct = 1 + np.count_nonzero(np.diff(values))
        if len(values) >= _DISTINCT_MIN_VALUES and distinct > _DISTINCT_SHARE * len(values):
            warnings.warn(
                f"{path}, column {name!r}: {distinct} of its first {len(values)} values are "
                "distinct, and a model learns nothing from a value that it meets once; "
                "if it names the row or holds a quantity, list it in `id`, `ignore` or `dense`",
                stacklevel=1,
            )
