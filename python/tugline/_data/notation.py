"""Tells from the other cells of a column what 11.833 and 01/02/2024 mean."""

from collections.abc import Iterable
from typing import NamedTuple

# With so many, it is no accident that each number with a mark has three digits after it.
_MANY_DOUBTFUL = 20
_SOME_HUNDREDS = 3


class Signs(NamedTuple):
    """The count of each `Sign` of runtime/data/cells.h."""

    points: int = 0
    commas: int = 0
    doubtful_points: int = 0
    doubtful_commas: int = 0
    hundreds: int = 0
    ungrouped: int = 0
    days_first: int = 0
    months_first: int = 0
    doubtful_dates: int = 0

    @property
    def doubtful_numbers(self) -> int:
        return self.doubtful_points + self.doubtful_commas

    @property
    def doubtful_mark(self) -> str:
        """The mark of its doubtful numbers, if they all have the same."""
        return _only(".", self.doubtful_points, ",", self.doubtful_commas)

    @property
    def shown_decimal(self) -> str:
        return _only(".", self.points, ",", self.commas)

    @property
    def shown_date_order(self) -> str:
        return _only("dmy", self.days_first, "mdy", self.months_first)


def sum_of(counts: Iterable[Iterable[int]]) -> Signs:
    return Signs(*map(sum, zip(*counts, strict=True)))


def evident_decimal(signs: Signs, given: str = "", trained: str = "", of_file: str = "") -> str:
    """The column's decimal mark, or "" if nothing tells.

    `given` is the job's, `trained` that of the column in training, and `of_file` that of the
    file's other numbers.
    """
    if mark := signs.shown_decimal or given:
        return mark
    if signs.points or not signs.doubtful_mark:
        return trained
    # Beside 968, and with no 11833, 11.833 has a mark of thousands.
    other = "," if signs.doubtful_mark == "." else "."
    if signs.hundreds >= _SOME_HUNDREDS and not signs.ungrouped:
        return other if signs.doubtful_numbers >= _MANY_DOUBTFUL else trained or other
    return trained or of_file


def usual_decimal(signs: Signs, has_semicolons: bool) -> str:
    """Where nothing tells: what a program would mean, or "" if there is reason to doubt that."""
    is_plausible = signs.doubtful_mark == "." or has_semicolons
    is_unopposed = not signs.commas and (signs.ungrouped or not signs.hundreds)
    return signs.doubtful_mark if is_plausible and is_unopposed else ""


def date_order(signs: Signs, given: str = "", trained: str = "") -> str:
    """Empty for dates that stay text, as they must if they did in training."""
    return "" if trained == "text" else signs.shown_date_order or given or trained


def _only(first: str, first_count: int, second: str, second_count: int) -> str:
    return "" if bool(first_count) == bool(second_count) else first if first_count else second
