"""Learns from a sample how the training files write their numbers, dates and codes."""

import warnings
from collections import defaultdict

import numpy as np

from tugline._base.errors import data_error
from tugline._data.fields import Fields
from tugline._data.files import DataFile
from tugline._data.notation import Signs, date_order, sum_of
from tugline._data.samples import FileSample, counts_of, keys_by_slot, samples_of

_BLOCKS = 32
_DISTINCT_SHARE = 0.95
_DISTINCT_MIN_VALUES = 200


def with_spellings(fields: Fields, files: list[DataFile], stored: Fields | None) -> Fields:
    """Infers the spelling rules, but keeps those of `stored`. It warns of all-distinct slots."""
    if stored is not None:
        kept = "key_rule", "verbatim", "decimals", "date_orders"
        fields = fields.replace(**{key: getattr(stored, key) for key in kept})
    samples = list(samples_of(files, fields, _BLOCKS))
    _warn_of_distinct_slots(samples, fields)
    if fields.is_literal:
        return fields
    if stored is None and fields.slots:
        verbatim = samples_of(files, fields.replace(verbatim=fields.slots), _BLOCKS)
        pairs = zip(samples, verbatim, strict=True)
        merged = {name for pair in pairs for name in _merging_slots(*pair, fields.slots)}
        fields = fields.replace(verbatim=sorted(merged))
    return _with_notations(fields, samples)


def _merging_slots(by_value: FileSample, verbatim: FileSample, slots: list[str]) -> list[str]:
    """Returns the slots in which one file has both 4.1 and 4.10, 007 and 7, or NA and nothing.

    One program wrote both, so they mean different things.
    """

    def values(sample: FileSample) -> list[int]:
        empty = np.zeros(len(slots), bool)
        for chunk in sample.chunks:
            empty |= (np.diff(chunk.offsets).reshape(-1, len(slots)) == 0).any(axis=0)
        keys = keys_by_slot(sample.chunks, len(slots))
        return [len(counts_of(each)) + gap for each, gap in zip(keys, empty, strict=True)]

    if sum(map(len, by_value.chunks)) != sum(map(len, verbatim.chunks)):
        return []
    counts = zip(slots, values(by_value), values(verbatim), strict=True)
    return [name for name, fewer, more in counts if fewer < more]


def _with_notations(fields: Fields, samples: list[FileSample]) -> Fields:
    numbers = {*dict(fields.dense_widths), fields.weight}
    marks: dict[str, set[str]] = defaultdict(set)
    dates: dict[str, Signs] = {}
    for file, _, sampling in samples:
        in_numbers = (signs for name, signs in sampling.signs.items() if name in numbers)
        of_file = sum_of(in_numbers).shown_decimal
        for name, signs in sampling.signs.items():
            if signs.days_first or signs.months_first or signs.ambiguous_dates:
                dates[name] = sum_of([signs, dates.get(name, Signs())])
            if not (signs.points or signs.commas or signs.ambiguous_numbers):
                continue
            mark, is_guess = fields.decimal_mark(name, signs, of_file, sampling.has_semicolons)
            is_risky = name in numbers and sampling.has_semicolons and not signs.ungrouped
            if mark and is_guess and is_risky:
                cause = (
                    f"numbers such as 1{mark}234 are read with {mark!r} as the decimal mark; "
                    "if it marks thousands, set `decimal` in [data] to the other"
                )
                warnings.warn(str(data_error(file, None, name, cause)), stacklevel=1)
            marks[name].add(mark)
    decimals = {name: known.pop() for name in marks if len(known := marks[name] - {""}) == 1}
    orders = {
        name: date_order(signs, fields.date_order or "") or "text"
        for name, signs in dates.items()
        if name not in fields.date_orders
    }
    for name in (name for name, order in orders.items() if order == "text"):
        warnings.warn(
            f"column {name!r}: dates such as 01/02/2024 do not show whether the day or the month "
            'is first, so they match no other spelling; set `date_order` to "dmy" or "mdy"',
            stacklevel=1,
        )
    return fields.replace(
        decimals=fields.decimals | decimals, date_orders=fields.date_orders | orders
    )


def _warn_of_distinct_slots(samples: list[FileSample], fields: Fields) -> None:
    chunks = [chunk for sample in samples for chunk in sample.chunks]
    for name, keys in zip(fields.slots, keys_by_slot(chunks, len(fields.slots)), strict=True):
        distinct = len(counts_of(keys)) if len(keys) >= _DISTINCT_MIN_VALUES else 0
        if distinct > _DISTINCT_SHARE * len(keys):
            warnings.warn(
                f"{samples[0].file}, column {name!r}: {distinct} of its first {len(keys)} values "
                "are distinct, and a model learns nothing from a value that it meets once; if it "
                "names the row, or holds a quantity or a list, put it in `id`, `ignore`, `dense` "
                "or `multi`",
                stacklevel=1,
            )
