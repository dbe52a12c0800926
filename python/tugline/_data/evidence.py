"""Statistical tests of how one sampled column relates to the label."""

import numpy as np
from numpy.typing import NDArray

# A threshold in standard deviations. Clicks are rare, so about 1% of columns reach it by chance.
_EVIDENT = 3.0
_MAX_BINS = 16
# A value or two that break a trend, such as a code for "unknown", do not make the column an id.
_SENTINELS = 2
# Fewer rows than this say nothing of a value's rate.
_MIN_GROUP_ROWS = 10
# Only a copy of the label explains this fraction of its variance.
_LEAK = 0.9

Codes = NDArray[np.intp]
Floats = NDArray[np.float64]


def has_effect(codes: Codes, labels: Floats) -> bool:
    """Whether rows with the same value have correlated labels."""
    return _agreement(codes, labels - labels.mean()) > _EVIDENT


def trend_and_identity(ranks: Codes, labels: Floats) -> tuple[bool, bool]:
    """Tests a numeric column, given each row's rank among the distinct values.

    Returns whether nearby values have similar click rates, as those of a quantity do, and whether
    each value also has its own rate, as an id does.
    """
    counts = np.bincount(ranks)
    bins = min(_MAX_BINS, max(1, len(counts) // 4))
    bin_of_value = (counts.cumsum() - counts) * bins // len(ranks)
    # Each value counts as one observation, however many rows it has.
    deviations = np.bincount(ranks, labels - labels.mean()) / np.sqrt(counts)
    has_trend = _agreement(bin_of_value, deviations) > _EVIDENT
    rows = bin_of_value[ranks]
    expected = _rates(rows, labels)[rows] if has_trend else labels.mean()
    odd_ones = _SENTINELS if has_trend else 0
    return has_trend, _agreement(ranks, labels - expected, odd_ones) > _EVIDENT


def leaks_label(codes: Codes, numbers: Floats, labels: Floats) -> bool:
    """Whether the label follows from the value, or from the number's side of a threshold.

    `numbers` has one for each code, with NaN where there is none.
    """
    if min(labels.sum(), len(labels) - labels.sum()) < _MIN_GROUP_ROWS:
        return False
    is_rare = np.bincount(codes) < _MIN_GROUP_ROWS
    if _explained(np.where(is_rare[codes], len(is_rare), codes), labels) > _LEAK:
        return True
    known = np.flatnonzero(np.isfinite(numbers))
    if len(known) < 2:
        return False
    known = known[np.argsort(numbers[known])]
    rows = np.bincount(codes)[known].cumsum()
    clicks = np.bincount(codes, labels)[known].cumsum()
    below, above = clicks[:-1] ** 2 / rows[:-1], (clicks[-1] - clicks[:-1]) ** 2
    threshold = numbers[known[np.argmax(below + above / (rows[-1] - rows[:-1]))]]
    sides = np.where(np.isfinite(numbers), numbers > threshold, 2)
    return _explained(sides[codes], labels) > _LEAK


def _agreement(groups: Codes, residuals: Floats, left_out: int = 0) -> float:
    """The sum of the products of pairs within a group, in its standard deviations by chance.

    The `left_out` groups that agree most are not counted.
    """
    sums, squares, fourths = (np.bincount(groups, residuals**power) for power in (1, 2, 4))
    counted = np.argsort(squares - sums**2)[left_out:]
    variance = 2 * (squares**2 - fourths)[counted].sum()
    return (
        float((sums**2 - squares)[counted].sum() / np.sqrt(variance)) if variance > 1e-12 else 0.0
    )


def _rates(groups: Codes, labels: Floats) -> Floats:
    return np.bincount(groups, labels) / np.maximum(1, np.bincount(groups))


def _explained(groups: Codes, labels: Floats) -> float:
    return float(1 - np.square(labels - _rates(groups, labels)[groups]).mean() / labels.var())
