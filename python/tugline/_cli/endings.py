"""Turns the exception that ends a command into one message and an exit status."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import typer

from tugline._base.errors import ConfigError, DataError, Error
from tugline._base.source import is_library, quote
from tugline._jobs.sigterm import TERMINATED_STATUS, TerminatedError

_JOB_FAILED = 1
_BAD_INPUT = 2


@contextlib.contextmanager
def exit_status(subject: Path | str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        typer.echo(f"tugline: {subject}: {error}", err=True)
        if isinstance(error, TerminatedError):
            raise typer.Exit(TERMINATED_STATUS) from None
        is_bad_input = isinstance(error, ConfigError | DataError)
        raise typer.Exit(_BAD_INPUT if is_bad_input else _JOB_FAILED) from None
    except Exception as error:
        place = _users_line(error)
        if place is None or os.environ.get("TUGLINE_LOG", "").lower() in ("debug", "trace"):
            raise
        cause = error.msg if isinstance(error, SyntaxError) else error
        typer.echo(
            f"tugline: {subject}: {place}: {type(error).__name__}: {cause}{quote(place)}\n"
            "TUGLINE_LOG=debug shows the whole stack.",
            err=True,
        )
        raise typer.Exit(_JOB_FAILED) from None


def _users_line(error: Exception) -> str | None:
    """The innermost "file:line" of the user's own code that the error has passed through."""
    if isinstance(error, SyntaxError) and error.filename and not is_library(error.filename):
        return f"{error.filename}:{error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        # Compiled extensions and generated code name files that are not there.
        if not is_library(frame.filename) and os.access(frame.filename, os.F_OK):
            return f"{frame.filename}:{frame.lineno}"
    return None


def format_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    line: str | None = None,
    plain: Callable[..., str] = warnings.formatwarning,
) -> str:
    """Formats a warning, and omits the source line if that is tugline's own."""
    if Path(filename).is_relative_to(Path(__file__).parents[1]):
        return f"tugline: warning: {message}\n"
    return plain(message, category, filename, lineno, line)
