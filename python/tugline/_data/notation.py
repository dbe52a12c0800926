"""Infers from a column's other cells what 11.833 and 01/02/2024 mean."""

from collections.abc import Iterable
from typing import NamedTuple

# With this many, it is no accident that every number with a mark has three digits after it.
_MANY_AMBIGUOUS = 20
_SOME_HUNDREDS = 3


class Signs(NamedTuple):
    """The count of each `Sign` of runtime/data/cells.h."""

    points: int = 0
    commas: int = 0
    ambiguous_points: int = 0
    ambiguous_commas: int = 0
    hundreds: int = 0
    ungrouped: int = 0
    days_first: int = 0
    months_first: int = 0
    ambiguous_dates: int = 0

    @property
    def ambiguous_numbers(self) -> int:
        return self.ambiguous_points + self.ambiguous_commas

    @property
    def ambiguous_mark(self) -> str:
        """The mark of its ambiguous numbers, if they all have the same."""
        return _only(".", self.ambiguous_points, ",", self.ambiguous_commas)

    @property
    def shown_decimal(self) -> str:
        return _only(".", self.points, ",", self.commas)

    @property
    def shown_date_order(self) -> str:
        return _only("dmy", self.days_first, "mdy", self.months_first)


def sum_of(counts: Iterable[Iterable[int]]) -> Signs:
    return Signs(*map(sum, zip(*counts, strict=True)))


def evident_decimal(signs: Signs, given: str = "", trained: str = "", of_file: str = "") -> str:
    """Returns the column's decimal mark, or "" if there is no evidence.

    `given` is the job's, `trained` that of the column in training, and `of_file` that of the
    file's other numbers.
    """
    if mark := signs.shown_decimal or given:
        return mark
    if signs.points or not signs.ambiguous_mark:
        return trained
    # If the column has 968 but no 11833, the mark in 11.833 separates thousands.
    other = "," if signs.ambiguous_mark == "." else "."
    if signs.hundreds >= _SOME_HUNDREDS and not signs.ungrouped:
        return other if signs.ambiguous_numbers >= _MANY_AMBIGUOUS else trained or other
    return trained or of_file


def usual_decimal(signs: Signs, has_semicolons: bool) -> str:
    """Guesses the mark that a program would mean, or returns "" if that is doubtful."""
    is_plausible = signs.ambiguous_mark == "." or has_semicolons
    is_unopposed = not signs.commas and (signs.ungrouped or not signs.hundreds)
    return signs.ambiguous_mark if is_plausible and is_unopposed else ""


def date_order(signs: Signs, given: str = "", trained: str = "") -> str:
    """Returns the date order, or "" for dates that stay text because they did in training."""
    return "" if trained == "text" else signs.shown_date_order or given or trained


def _only(first: str, first_count: int, second: str, second_count: int) -> str:
    return "" if bool(first_count) == bool(second_count) else first if first_count else second
