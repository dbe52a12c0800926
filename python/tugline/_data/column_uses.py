"""Infers from a sample whether a column is dense, sparse, both or useless."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tugline._base.native import core
from tugline._data.evidence import Codes, Floats, has_effect, leaks_label, trend_and_identity
from tugline._data.inference import NO_LABELS, items_in
from tugline._data.notation import Signs, evident_decimal

_ENOUGH_TO_JUDGE = 50
# Thresholds for the fraction of values that the whole data is expected to hold more than once.
_FEW_REPEAT = 0.1
_SOME_REPEAT = 0.3
# A few words among numbers say that a number is missing.
_MAX_MISSING_WORDS = 8
# With so few values, a trend cannot be distinguished from a separate rate for each.
_FEW_VALUES = 8
_LARGE_SHARE = 0.25
_MANY_DATES = 1000
# The first three are hardly ever part of a value.
_SURE_SEPARATORS = ("|", "^", "\x02")
_SEPARATORS = (*_SURE_SEPARATORS, ";", ",", " ")
# Whole numbers with zeros in front, or mostly of such a size, are codes.
_PADDED = re.compile(r"0\d+")
_HASH = 1e15
_LONG_ID = 1e11
_ROUNDED_ID = re.compile(r"\d(\.\d+)?[eE]\+(1[1-9]|2\d)")


@dataclass
class Use:
    is_dense: bool = False
    is_sparse: bool = False
    separator: str = ""
    # The non-numeric words in the column, if it is dense.
    missing: list[str] = field(default_factory=list)
    leaks_label: bool = False


class Column:
    """A sampled column. `share` is the sampled fraction of rows, `decimal` the file's mark."""

    def __init__(self, cells: Sequence[str], labels: Floats, share: float, decimal: str) -> None:
        self.labels, self.share = labels, share
        self.values = list(dict.fromkeys(cells))
        places = {value: place for place, value in enumerate(self.values)}
        self.codes: Codes = np.fromiter(map(places.__getitem__, cells), np.intp, len(cells))
        self.counts = np.bincount(self.codes, minlength=len(self.values))
        self.numbers, signs = core.numbers_in(self.values, ".")
        if evident_decimal(Signs(*signs), of_file=decimal) == ",":
            self.numbers, _ = core.numbers_in(self.values, ",")

    def texts(self, chosen: NDArray[np.bool_]) -> list[str]:
        return [self.values[place] for place in np.flatnonzero(chosen)]

    def share_that_repeats(self, counts: Codes) -> float:
        """Extrapolates the fraction of repeated values to all the data, assuming random order."""
        alone = np.count_nonzero(counts == 1) / max(1, counts.sum())
        return float(1 - alone ** (1 / self.share))


def use_of(column: Column) -> Use:
    use = _use_as_lists(column) or _use_as_numbers(column) or _use_as_text(column)
    use.leaks_label = leaks_label(column.codes, column.numbers, column.labels)
    return use


def _use_as_lists(column: Column) -> Use | None:
    cells = [value for value in column.values if value.lower() not in NO_LABELS]
    separator = next((each for each in _SEPARATORS if _separates_lists(each, cells)), "")
    if not separator and not re.search(r"\x1e|^[\[{].*[\]}]$", "\n".join(cells), re.MULTILINE):
        return None
    lists = [items_in(cell, separator) for cell in cells]
    if not separator and sum(len(items) != 1 for items in lists) * 50 < len(lists):
        return None
    numbers, _ = core.numbers_in([item for items in lists for item in items], ".")
    is_vector = (
        len({len(items) for items in lists if items}) == 1
        and not np.isinf(numbers).any()
        and bool((numbers % 1 > 0).any())
    )
    return Use(is_dense=is_vector, is_sparse=not is_vector, separator=separator)


def _separates_lists(separator: str, cells: list[str]) -> bool:
    """`cells` are distinct."""
    joined = [cell for cell in cells if separator in cell and cell[0] not in "[{("]
    if len(joined) * 50 < max(1, len(cells)) or not joined:
        return False
    if separator in _SURE_SEPARATORS:
        return True
    if sum(map(core.is_date, joined[:100])) * 2 > len(joined[:100]):
        return False
    if np.isfinite(core.numbers_in(joined, ".")[0]).mean() > 0.9:
        # A tenth of the groups of thousands begin with 0, and no id does.
        later = [cell.split(separator)[1:] for cell in joined]
        is_long = sum(len(groups) > 1 for groups in later) >= _ENOUGH_TO_JUDGE
        return is_long and not any(group[0] == "0" for groups in later for group in groups)
    items = Counter(item.strip() for cell in cells for item in cell.split(separator))
    are_numbers = not np.isinf(core.numbers_in(list(items), ".")[0]).any()
    # The items of lists come again in other lists, and the words of names mostly do not.
    shared = sum(count for count in items.values() if count > 1) / items.total()
    lengths = {cell.count(separator) for cell in cells}
    return are_numbers or (shared > 0.7 and len(lengths) > 2) or len(items) < 0.5 * len(cells)


def _use_as_numbers(column: Column) -> Use | None:
    is_number = np.isfinite(column.numbers)
    texts, words = column.texts(is_number), column.texts(np.isinf(column.numbers))
    if not texts or len(words) > min(_MAX_MISSING_WORDS, len(texts) // 4):
        return None
    distinct, rank_of = np.unique(column.numbers[is_number], return_inverse=True)
    are_whole, size = not (distinct % 1).any(), np.median(np.abs(distinct))
    if size > _LONG_ID and any(map(_ROUNDED_ID.fullmatch, texts)):
        return Use()
    if are_whole and (size > _HASH or any(map(_PADDED.fullmatch, texts))):
        return None
    present = is_number[column.codes]
    ranks = rank_of[(is_number.cumsum() - 1)[column.codes[present]]]
    if are_whole and _numbers_the_rows(distinct, ranks, column.share):
        return Use()
    if len(distinct) <= 2:
        # Only a category can tell a missing value from the one that is there.
        # Beside yes and no, a third word may come.
        is_sparse = not present.all() or any(map(str.isalpha, texts))
        # One that is all zeros may be a quantity that begins later.
        return Use(is_dense=not is_sparse or texts == ["0"], is_sparse=is_sparse)

    has_trend, has_identity = trend_and_identity(ranks, column.labels[present])
    repeats = column.share_that_repeats(np.bincount(ranks))
    # A small part of the data may not show what an id is worth, and large data can afford one.
    may_be_id = repeats > _SOME_REPEAT and (not has_trend or column.share < _LARGE_SHARE)
    is_sparse = (has_identity and repeats > _FEW_REPEAT) or (are_whole and may_be_id)
    if is_sparse and are_whole and has_identity and not has_trend and len(distinct) > _FEW_VALUES:
        return Use(is_sparse=True)
    # A number that has lost digits on its way through a float cannot be a key.
    is_sparse = is_sparse and not any(map(_ROUNDED_ID.fullmatch, texts))
    return Use(is_dense=True, is_sparse=is_sparse, missing=words)


def _numbers_the_rows(distinct: Floats, ranks: Codes, share: float) -> bool:
    """Whether the column is a counter or a timestamp, for which new rows have new values."""
    if len(ranks) < _ENOUGH_TO_JUDGE or len(distinct) < 0.95 * len(ranks):
        return False
    is_full = len(distinct) == len(ranks) and np.ptp(distinct) * share < 2 * len(ranks)
    return bool(is_full or (np.diff(ranks) >= 0).mean() > 0.99)


def _use_as_text(column: Column) -> Use:
    is_filled = np.array([value.lower() not in NO_LABELS for value in column.values], bool)
    counts, texts = column.counts[is_filled], column.texts(is_filled)
    if counts.sum() < _ENOUGH_TO_JUDGE:
        return Use(is_sparse=True)
    if len(texts) > _MANY_DATES and all(":" in t and core.is_date(t) for t in texts[:100]):
        return Use()
    present = is_filled[column.codes]
    is_useful = column.share_that_repeats(counts) > _SOME_REPEAT
    return Use(is_sparse=is_useful or has_effect(column.codes[present], column.labels[present]))
