"""Chooses few of a test's parametrised cases that still have every value, or pair of values."""

from collections import Counter
from itertools import combinations


def covering_cases(cases, strength=1):
    """The indices of some `cases`, which hold every `strength` values that any case holds together.

    A case maps each parameter's name to its value. Values are compared by identity, since pytest
    gives the same object to each case, and many cannot be hashed.
    """
    values = [[(name, id(value)) for name, value in case.items()] for case in cases]
    covers = [set(combinations(each, strength)) for each in values]
    missing, uses, chosen = set().union(*covers), Counter(), []
    while missing:
        # Of equally useful cases, the one with the least used values spreads the choice evenly.
        best = max(
            range(len(cases)),
            key=lambda i: (len(covers[i] & missing), -sum(uses[value] for value in values[i])),
        )
        chosen.append(best)
        missing -= covers[best]
        uses.update(values[best])
    return sorted(chosen)
