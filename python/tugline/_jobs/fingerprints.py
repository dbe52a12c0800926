"""Detects whether a job's data has changed since its checkpoint."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import xxhash

from tugline._base.errors import CheckpointError

# A larger file is fingerprinted by its size and by samples of this many bytes in all.
_WHOLE_FILE_BYTES = 64 << 20
_SAMPLES = 64


def fingerprints_of(files: Iterable[Path]) -> dict[str, str]:
    """Returns fingerprints of the contents, keyed by path from the job's folder."""
    return {name_of(path): _fingerprint(path) for path in files}


def check_unchanged(folder: Path, then: dict[str, str], now: dict[str, str] | None = None) -> None:
    """With `now`, no file may have been added either."""
    found = fingerprints_of(map(Path, then)) if now is None else now
    for name in then | found:
        if then.get(name) != found.get(name):
            change = (
                "is new" if name not in then else "has changed" if found.get(name) else "is gone"
            )
            raise CheckpointError(
                f"the data file {name} {change} since {folder} was saved, so the job cannot find "
                "its position; put the data back, or give [checkpoint] another dir"
            )


def name_of(path: Path) -> str:
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)


def fingerprint_of(file: IO[bytes], size: int) -> str:
    checksum, length = xxhash.xxh3_64(), _WHOLE_FILE_BYTES // _SAMPLES
    stride = max(length, (size - length) // (_SAMPLES - 1))
    for start in [*range(0, size, stride), max(size - length, 0)]:
        file.seek(start)
        checksum.update(file.read(length))
    return f"{size}:{checksum.hexdigest()}"


def _fingerprint(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            return fingerprint_of(file, os.fstat(file.fileno()).st_size)
    except OSError:
        return ""
