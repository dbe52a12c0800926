"""Proposes the [data] table of a click-through job from a sample of its files."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from tugline._base.errors import ConfigError, data_error, suggestion
from tugline._base.native import core
from tugline._data.column_uses import Column, Use, use_of
from tugline._data.csv_layout import NUMBER, layout_by_shape
from tugline._data.data_table import MAX_SLOTS, DataTable, Format
from tugline._data.fields import Fields
from tugline._data.files import DataFile, partition_columns
from tugline._data.inference import (
    LABEL_FIRST_FORMATS,
    NO_LABELS,
    POSITIVE_LABELS,
    WORD_FORMATS,
    first_with_rows,
    in_natural_order,
    infer_fields,
    is_index,
    loose_names,
    negative_labels,
)
from tugline._data.notation import sum_of
from tugline._data.parquet import parquet_names
from tugline._data.reading import ITEM_SEPARATOR, folded, respelt
from tugline._data.samples import samples_of, texts_in

_BLOCKS = 64
# In the order of preference. The others may be features too, and count only with two values.
_SURE_LABEL_NAMES = (("label", "click"), ("clicked", "is_click", "clk"))
_LABEL_NAMES = (*chain(*_SURE_LABEL_NAMES), "y", "target", "class", "outcome")
_YES = ("yes", "y", "t", "click", "clicked", "positive", "pos")
# From so many rows on, a hundredth of them is enough to validate with.
_MANY_ROWS = 10_000_000

Columns = dict[str, Sequence[str]]


class Proposal(NamedTuple):
    # All keys but `train`.
    table: dict[str, Any]
    # Points that only the user can decide, such as a column that leaks the label.
    notes: list[str]


def propose(files: list[DataFile], label: str | None, given: dict[str, str]) -> Proposal:
    """Proposes a table that, with the keys `given`, passes the checks at a job's start."""
    table: dict[str, Any] = dict(given)
    file, form, head = first_with_rows(files, _fields(table))
    if form in LABEL_FIRST_FORMATS and label is not None:
        raise ConfigError(f"{file} has its label first on each line, with no name; drop --label")
    if form == "libsvm":
        return Proposal({"validation": 0.1} | table | _libsvm_numbers(head), [])
    if form == "csv":
        names, has_header = _header(file, head, label)
        table |= {} if has_header else {"columns": names}
    else:
        names = parquet_names(file) if form == "parquet" else loose_names(files, form, _fields({}))
        names, has_header = ["label"] * (form == "libffm") + names, True
    names = [*names, *([] if form in WORD_FORMATS else partition_columns(files))]
    columns, share = _sample(files, table, [n for n in dict.fromkeys(names) if not is_index(n)])

    label = _label(file, columns, label, has_header)
    classes = [core.canonical_label(cell) for cell in columns.pop(label)]
    table |= {} if form == "libffm" else {"label": label}
    table |= _classes(file, label, Counter(c for c in classes if c not in NO_LABELS), form)
    positive = set(table.get("positive", POSITIVE_LABELS))
    has_label = [each not in NO_LABELS for each in classes]
    labels = np.array([each in positive for each in compress(classes, has_label)], float)
    columns = {name: list(compress(cells, has_label)) for name, cells in columns.items()}
    if form == "libffm":
        uses = {name: _use_of_field(cells) for name, cells in columns.items()}
    else:
        decimal = given.get("decimal") or _usual_decimal(columns)
        uses = {n: use_of(Column(cells, labels, share, decimal)) for n, cells in columns.items()}
    table |= _keys_for(uses)
    infer_fields(DataTable(train=[file.name], **table), files)
    ignored = set(table.get("ignore", ()))
    notes = [
        f"column {name!r} gives the label away"
        + (", and is left out" if name in ignored else "; unless it is known beforehand, ignore it")
        for name, use in uses.items()
        if use.leaks_label
    ]
    if empty := [name for name, cells in columns.items() if not any(cells)]:
        notes.append(
            f"the sample has no value for {', '.join(map(repr, empty)):.300}; list any that is to "
            "hold quantities in `dense`"
        )
    for note in notes:
        warnings.warn(note, stacklevel=1)
    return Proposal(
        {"validation": 0.1 if len(labels) / share < _MANY_ROWS else 0.01} | table, notes
    )


def _fields(table: dict[str, Any]) -> Fields:
    return Fields.as_written(DataTable(train=["any"], **table))


def _libsvm_numbers(head: list[str]) -> dict[str, list[str]]:
    """The indices that have other values than 0 and 1."""
    pairs = re.findall(r"\s(\d+):(\S+)", "\n".join(head))
    numbers, _ = core.numbers_in([value for _, value in pairs], ".")
    dense = in_natural_order(pairs[at][0] for at in np.flatnonzero((numbers != 0) & (numbers != 1)))
    return {"dense": dense} if 0 < len(dense) <= MAX_SLOTS else {}


def _header(file: DataFile, head: list[str], label: str | None) -> tuple[list[str], bool]:
    """The columns of a CSV file, and whether it has their names."""
    layout = layout_by_shape(head)
    if layout is None:
        raise data_error(file, None, None, "the file is empty")
    if len(layout.names) + len(file.partition) < 2:
        raise data_error(file, None, None, "it has one column, and a job needs a label and more")
    wanted = set(map(folded, ["label"] if label is None else ["label", label]))
    is_known = not wanted.isdisjoint(map(folded, layout.names))
    if (
        is_known
        or not any(map(NUMBER.fullmatch, layout.names))
        or _is_unlike_rows(layout.names, head)
    ):
        return layout.names, True
    return [f"c{place}" for place in range(1, len(layout.names) + 1)], False


def _is_unlike_rows(names: list[str], head: list[str]) -> bool:
    """Whether the first row has a label's name that no later row has, as a value would be."""
    text = "\n".join(head[:200]).lower()
    return any(text.count(name) == 1 for name in _LABEL_NAMES if name in map(folded, names))


def _sample(
    files: list[DataFile], table: dict[str, Any], names: list[str]
) -> tuple[Columns, float]:
    """Returns the sampled columns, and the fraction of all rows that they cover."""
    samples = list(samples_of(files, _fields(table), _BLOCKS, names, is_spread=True))
    columns = texts_in([chunk for sample in samples for chunk in sample.chunks], names)
    if not any(columns.values()):
        raise data_error(files[0], None, None, "it has no rows that can be read")
    read = sum(sample.file.size * sample.sampling.share_read for sample in samples)
    return columns, read / max(1, sum(file.size for file in files)) or 1.0


def _label(file: DataFile, columns: Columns, given: str | None, has_header: bool) -> str:
    if given is not None:
        spellings = dict(zip(respelt(list(columns), [given]), columns, strict=True))
        if given not in spellings:
            hint = suggestion(given, columns) or f"; the columns are {', '.join(columns):.300}"
            raise data_error(file, None, given, "there is no such column" + hint)
        return spellings[given]

    def is_binary(name: str) -> bool:
        values = set(columns[name])
        return len(values) < 20 and len(set(map(core.canonical_label, values)) - NO_LABELS) == 2

    # RecBole's names end in a type, as label:float does.
    by_name = {folded(name.partition(":")[0]): name for name in columns}
    by_name |= {folded(name): name for name in columns}
    for words in _SURE_LABEL_NAMES:
        if sure := [by_name[word] for word in words if word in by_name]:
            return next(filter(is_binary, sure), sure[0])
    binary = list(filter(is_binary, columns))
    for name in (by_name[word] for word in _LABEL_NAMES if word in by_name):
        if name in binary:
            return name
    if len(binary) == 1:
        return binary[0]
    hint = "" if has_header else ", by its place: c1, c2 and so on"
    found = f"{', '.join(map(repr, binary)):.300} each have" if binary else "no column has"
    raise ConfigError(f"{file}: {found} two values; name the one to predict with --label{hint}")


def _classes(
    file: DataFile, label: str, counts: Counter[str], form: Format
) -> dict[str, list[str]]:
    """`positive` and `negative`, unless a job knows these labels by itself."""
    known = {*POSITIVE_LABELS, *negative_labels(form)}
    if counts and counts.keys() <= known:
        return {}
    if len(counts) == 2:
        if all(map(NUMBER.fullmatch, counts)):
            return {"positive": [max(counts, key=float)]}
        # Or else the rarer, as clicks are.
        return {"positive": [min(counts, key=lambda text: (text not in _YES, counts[text], text))]}
    # A larger number is more likely a row of totals.
    if counts.keys() <= set(map(str, range(10))) and counts["0"] * 2 > counts.total():
        warnings.warn(f"column {label!r} holds counts, and any above 0 is a click", stacklevel=1)
        return {"positive": in_natural_order(counts.keys() - {"0"}), "negative": ["0"]}
    shown = ", ".join(repr(text) for text, _ in counts.most_common(5))
    cause = f"a label needs two values, and the sampled rows have {len(counts)}: {shown}"
    raise data_error(file, None, label, cause)


def _usual_decimal(columns: Columns) -> str:
    read = (core.numbers_in(list(cells[:200]), ".") for cells in columns.values())
    of_numbers = (signs for numbers, signs in read if not np.isinf(numbers).any())
    return sum_of(of_numbers).shown_decimal


def _use_of_field(cells: Sequence[str]) -> Use:
    """Chooses the use of a libffm field, whose cells are pairs of an index and a value."""
    pairs = [pair.partition(":") for cell in cells if cell for pair in cell.split(ITEM_SEPARATOR)]
    # Values that merely scale a row to length 1 are as few as the rows' lengths.
    is_number = len({pair[0] for pair in pairs}) == 1 and len({pair[2] for pair in pairs}) > 1
    return Use(is_dense=is_number, is_sparse=not is_number)


def _keys_for(uses: dict[str, Use]) -> dict[str, Any]:
    has_both = any(use.is_dense and use.is_sparse for use in uses.values())
    keys = {
        "dense": in_natural_order(name for name, use in uses.items() if use.is_dense),
        "sparse": in_natural_order(n for n, use in uses.items() if has_both and use.is_sparse),
        "ignore": [name for name, use in uses.items() if not (use.is_dense or use.is_sparse)],
        "missing": sorted({word for use in uses.values() for word in use.missing}),
        "multi": {name: use.separator for name, use in uses.items() if use.separator},
    }
    return {key: value for key, value in keys.items() if value}
