"""Checks and writes the files that flags name."""

import os
from pathlib import Path

import typer

from tugline._base.errors import Error


def checked_outputs(job_file: Path, **flags: Path | None) -> list[Path | None]:
    """Returns the flags' absolute paths, and checks them before the job spends any time."""
    taken = {os.path.realpath(job_file): "the job file"}
    for flag, path in flags.items():
        if path is None:
            continue
        if use := taken.get(os.path.realpath(path)):
            raise typer.BadParameter(f"{path} is {use}", param_hint=f"--{flag}")
        taken[os.path.realpath(path)] = f"also the file of --{flag}"
        if not can_write(path):
            raise typer.BadParameter(f"cannot write to {path}", param_hint=f"--{flag}")
    return [path and path.absolute() for path in flags.values()]


def can_write(path: Path) -> bool:
    try:
        is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
        return is_writable and path.parent.is_dir() and not path.is_dir()
    except OSError:
        return False


def write_text(path: Path, text: str) -> None:
    """Writes in place, because the path may be /dev/stdout or a bind-mounted file."""
    try:
        path.write_bytes(text.encode())
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot write to {path}: {error}") from None
