"""The errors that tugline raises, and helpers that word their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """The base of all of tugline's errors."""


class ConfigError(Error):
    """An argument, a job file or a batch cannot be used as it is."""


class CaptureError(Error):
    """The model or the loss cannot be captured. The message names the file and line."""


class DataError(Error):
    """Data cannot be read. `file`, `line` and `column` say where; each is None if none applies.

    In Parquet, `line` is the row's number from 1, and in raw columns its index.
    """

    def __init__(
        self,
        message: str,
        file: str | None = None,
        line: int | None = None,
        column: str | None = None,
    ) -> None:
        super().__init__(message)
        self.file = file
        self.line = line
        self.column = column


class OpError(Error):
    """A kernel failed. The step is rolled back, and the next step works."""


class NodeError(Error):
    """A node died or stopped responding. The pipeline cannot continue."""

    def __init__(self, message: str, rank: int = 0, host: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host


class CheckpointError(Error):
    """Saving or loading failed. Earlier checkpoints are intact, and training can continue."""


class TimeLimitError(Error, TimeoutError):
    """A call timed out. Callers catch it as a TimeoutError."""


for _error in (Error, ConfigError, CaptureError, DataError, OpError, NodeError, CheckpointError):
    _error.__module__ = "tugline"


class UnsupportedError(Exception):
    """Capture turns this into a CaptureError with the user's line."""

    def __init__(
        self, reason: str, place: str = "", kind: type[CaptureError] = CaptureError
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.place = place
        self.kind = kind


class NeedsPythonError(UnsupportedError):
    """The code cannot be traced, but a pipeline can run it as Python."""


def from_failure(kind: str, message: str, rank: int, host: str) -> Error:
    """Converts a `Failure` of messages/cluster.proto. The extension calls this."""
    if kind == "NODE":
        return NodeError(message, rank, host)
    kinds: dict[str, type[Error]] = {
        "CONFIG": ConfigError,
        "CAPTURE": CaptureError,
        "OP": OpError,
        "TIMEOUT": TimeLimitError,
        "CHECKPOINT": CheckpointError,
    }
    return kinds.get(kind, Error)(message)


def with_remark(error: NodeError, remark: str) -> NodeError:
    """Appends the remark to the error's first line, before the node's log."""
    first, line_end, log = str(error).partition("\n")
    return NodeError(f"{first}; {remark}{line_end}{log}", error.rank, error.host)


def data_error(
    file: object, line: int | None, column: str | None, cause: str, unit: str = "line"
) -> DataError:
    """Builds an error whose message gives the place and then the cause."""
    name = None if file is None else str(file)
    places = [
        name,
        line is not None and f"{unit} {line}",
        column is not None and f"column {column!r}",
    ]
    message = ", ".join(str(place) for place in places if place) + ": " + cause
    return DataError(message, name, line, column)


def suggestion(wrong: str, right: Iterable[str]) -> str:
    """Returns a "did you mean" suffix for a message, or "" if no name is close."""
    names = {name.lower(): name for name in right}
    nearest = get_close_matches(wrong.lower(), names, n=1)
    return f"; did you mean {names[nearest[0]]!r}?" if nearest else ""
