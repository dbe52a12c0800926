"""Completes a job's [data] table from the first lines of its files."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

from tugline._base.errors import ConfigError, data_error, suggestion
from tugline._base.native import core
from tugline._data.csv_rows import csv_layout, csv_parser
from tugline._data.data_table import MAX_SLOTS, DataTable, Format
from tugline._data.fields import LIBSVM_SLOT, PADDED_FORMATS, Fields
from tugline._data.files import DataFile, partition_columns
from tugline._data.formats import format_of, read_file
from tugline._data.json_lines import json_names
from tugline._data.parquet import parquet_names
from tugline._data.reading import ITEM_SEPARATOR, Reading, respelt
from tugline._data.samples import only_for_text, samples_of, some_of, texts_in
from tugline._data.spellings import with_spellings
from tugline._data.words import slots_in

NO_LABELS = {"", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
POSITIVE_LABELS = ("1", "true", "yes")
# Their label is first on each line, and has no name.
LABEL_FIRST_FORMATS = ("libsvm", "libffm")
# They have neither a header nor a partition's columns.
WORD_FORMATS = (*LABEL_FIRST_FORMATS, *PADDED_FORMATS)

_BLOCKS_FOR_WIDTHS = 16


def infer_fields(table: DataTable, files: list[DataFile], stored: Fields | None = None) -> Fields:
    """Infers the fields. For a warm start, what `table` leaves open comes from `stored`."""
    if stored is not None:
        table = _completed(table, stored)
    fields = Fields.as_written(table)
    file, form, head = first_with_rows(files, fields)
    if table.label is None and form not in LABEL_FIRST_FORMATS:
        raise ConfigError(
            "[data]: the key 'label' is missing; name the column, as in label = \"y\""
        )
    if table.columns is None and form == "multislot":
        raise ConfigError("[data]: MultiSlot files do not name their slots; list them in `columns`")

    slots = _slots_of(table, fields.label, form, _names_in(files, file, form, head, fields))
    if len(slots) > MAX_SLOTS:
        raise ConfigError(
            f"[data]: {file} has {len(slots):,} slots, and the limit is {MAX_SLOTS:,}; choose some "
            "with `sparse`"
        )
    fields = fields.replace(slots=slots, zero_is_padding=form in PADDED_FORMATS)
    if not slots and not table.dense:
        raise ConfigError(f"[data]: no column of {file} is left to learn from")
    for name in table.multi.keys() - {*slots, *table.dense, *table.ignore}:
        hint = suggestion(name, slots)
        raise ConfigError(f"[data]: `multi` names {name!r}, which is not a feature{hint}")
    fields = fields.replace(dense_widths=_dense_widths(files, form, fields, stored))
    fields = fields.replace(**_labels(files, form, table, fields))
    return with_spellings(fields, files, stored)


def _completed(table: DataTable, stored: Fields) -> DataTable:
    ignored = set(table.ignore)
    keys = {
        "sparse": [name for name in stored.slots if name not in ignored],
        "dense": [name for name, _ in stored.dense_widths if name not in ignored],
        "multi": stored.multi,
        "missing": stored.missing,
    }
    return table.model_copy(
        update={k: v for k, v in keys.items() if k not in table.model_fields_set}
    )


def first_with_rows(files: list[DataFile], fields: Fields) -> tuple[DataFile, Format, list[str]]:
    """Returns the first file with rows, its format and its head. Spark writes empty parts."""
    for file in files:
        form, head = format_of(file, fields)
        if form == "parquet" or any(line.strip() for line in head):
            return file, form, head
    raise data_error(files[0], None, None, "the file is empty")


def loose_names(files: list[DataFile], form: Format, fields: Fields) -> list[str]:
    """Returns the column names for the formats in which each line names its own."""
    names_in = json_names if form == "jsonl" else slots_in
    heads = (format_of(file, fields) for file in some_of(files))
    return list(dict.fromkeys(n for each, head in heads if each == form for n in names_in(head)))


def _names_in(
    files: list[DataFile], file: DataFile, form: Format, head: list[str], fields: Fields
) -> list[str]:
    """The data's columns as the job spells them, once it is checked that it has the job's."""
    reading = Reading(fields, labelled=True, keep=[] if fields.id is None else [fields.id])
    if form == "libsvm":
        return []
    folders = [] if form in WORD_FORMATS else list(file.partition)
    if form in ("slots", "libffm", "jsonl"):
        names = loose_names(files, form, fields) + [fields.label] * (form == "libffm")
        found = respelt([*names, *folders], reading.needed) if form == "jsonl" else names
        Reading(fields.replace(slots=[], dense_widths=[]), True).checked_names(found, file)
        # A slot may be rare.
        for name in set(reading.needed).difference(found):
            hint = suggestion(name, names)
            warnings.warn(f"{file}: its first lines have no slot {name!r}{hint}", stacklevel=1)
    else:
        if form == "csv":
            if (layout := csv_layout(file, head, reading)) is None:
                raise data_error(file, None, None, "the file is empty")
            csv_parser(file, layout, reading)
            names = layout.names
        else:
            names = parquet_names(file) if form == "parquet" else fields.columns or []
        found = reading.checked_names([*names, *set(folders).difference(names)], file)
        for name in set(fields.ignore).difference(respelt(found, fields.ignore)):
            # It matters, because a misspelt name would leave the column in.
            if not is_index(name):
                cause = "`ignore` names it, but there is no such column" + suggestion(name, names)
                raise data_error(file, None, name, cause)
    names = [*names, *(partition_columns(files) if folders else [])]
    return respelt(names, [*reading.needed, *fields.ignore, *fields.multi])


def is_index(name: str) -> bool:
    """Whether it is how pandas writes its row numbers."""
    return re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name) is not None


def _slots_of(table: DataTable, label: str, form: Format, names: list[str]) -> list[str]:
    if form == "libsvm":
        return list(dict.fromkeys([*(table.sparse or []), LIBSVM_SLOT]))
    if table.sparse is not None:
        return table.sparse
    taken = {label, table.weight, table.id, *table.dense, *table.ignore}
    return in_natural_order(name for name in names if name not in taken and not is_index(name))


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorts names, so that a model does not depend on the order of a file's columns."""

    def natural(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name

    return sorted(set(names), key=natural)


def _dense_widths(
    files: list[DataFile], form: Format, fields: Fields, stored: Fields | None
) -> list[tuple[str, int]]:
    """For each dense column, the most common count of numbers."""
    widths = dict(fields.dense_widths)
    if not widths or form == "libsvm":
        return fields.dense_widths
    earlier = dict(stored.dense_widths if stored else ())
    samples = samples_of(files, only_for_text(fields), _BLOCKS_FOR_WIDTHS, list(widths))
    chunks = [chunk for sample in samples for chunk in sample.chunks]
    for name, cells in texts_in(chunks, list(widths)).items():
        separator, filled = fields.multi.get(name, ""), list(filter(None, cells))
        counts = Counter(
            len(items_in(cell, separator)) for cell in filled[:: 1 + len(filled) // 50]
        )
        widths[name] = counts.most_common(1)[0][0] if counts else 0
        widths[name] = widths[name] or earlier.get(name, 1)
    return list(widths.items())


def items_in(cell: str, separator: str = "") -> list[str]:
    """Splits a sampled cell into its items."""
    return [item for part in cell.split(ITEM_SEPARATOR) for item in core.items_of(part, separator)]


def negative_labels(form: Format) -> list[str]:
    """Returns the labels that are negative by default."""
    return ["0", "false", "no", *["-1"] * (form in LABEL_FIRST_FORMATS)]


def _labels(
    files: list[DataFile], form: Format, table: DataTable, fields: Fields
) -> dict[str, list[str]]:
    def texts(labels: Sequence[object]) -> list[str]:
        # The parser folds the case of ASCII letters only.
        cases = (f(str(label)) for label in labels for f in (str, str.lower, str.upper, str.title))
        return list(dict.fromkeys(map(core.canonical_label, cases)))

    positive, negative = texts(table.positive or []), texts(table.negative or [])
    for label in positive:
        if label in negative:
            raise ConfigError(f"[data]: the label {label!r} is in both `positive` and `negative`")
    if positive and not negative:
        negative = texts(_commonest_other_label(files, fields, positive))
    return {
        "positive": positive or [label for label in POSITIVE_LABELS if label not in negative],
        "negative": negative or [label for label in negative_labels(form) if label not in positive],
    }


def _commonest_other_label(files: list[DataFile], fields: Fields, positive: list[str]) -> list[str]:
    """Returns only one negative label, so that a third value is still an error."""
    reading = Reading(only_for_text(fields), False, [fields.label], True, is_quiet=True)
    for chunk in (chunk for file in files for chunk in read_file(file, reading)):
        counts = Counter(map(core.canonical_label, chunk.ids))
        for label, _ in counts.most_common():
            if label not in positive and label not in NO_LABELS:
                return [label]
    return []
