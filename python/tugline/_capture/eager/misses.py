"""How Python on a rank says that it does what its capture did not foresee."""

import enum
import json
from typing import Any


class Kind(enum.StrEnum):
    # It uses an operand that it was not given. The detail is the operand's index.
    OPERAND = enum.auto()
    # It changes operands in place. The detail lists them.
    WRITES = enum.auto()
    # It draws from torch's generator.
    DRAWS = enum.auto()
    # It draws from Python's generators, or uses a variable that it must be given in each step.
    STATE = enum.auto()
    # Those variables have outgrown their tensor. The detail is their size.
    CAPACITY = enum.auto()
    # It makes another call of a module that is compiled. The detail is the line.
    CALL = enum.auto()
    # It returns something else. The detail lists the variables that it changes, by object and name.
    RESULT = enum.auto()
    # Other results or operands take part in the gradient.
    GRADIENT = enum.auto()
    # It uses an object that cannot be pickled. The detail is the name of its class.
    OBJECT = enum.auto()
    # It uses a list of the batch that no tensor can hold, such as one of strings.
    ARRAY = enum.auto()
    # It uses an object that another function was told to leave out of its result.
    LEFT_OUT = enum.auto()


class Miss(BaseException):
    """It is no Exception, so that the user's `except` lets it pass."""

    def __init__(self, kind: Kind, detail: Any = None) -> None:
        super().__init__()
        self.kind, self.detail = kind, detail
        self.token = ""

    def __str__(self) -> str:
        return f"{self.token} {json.dumps([self.kind, self.detail])}"

    @classmethod
    def in_message(cls, message: str, token: str) -> "Miss":
        """A failure comes back from a rank as text."""
        (kind, detail), _ = json.JSONDecoder().raw_decode(message.partition(f"{token} ")[2])
        return cls(Kind(kind), detail)
