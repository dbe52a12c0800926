"""What [checkpoint] means to every kind of job: SIGTERM, and data that must not change."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tugline._errors import CheckpointError, Error

# A larger file is known by its size and by samples of these many bytes in all.
_WHOLE_FILE_BYTES = 64 << 20
_SAMPLES = 64


class TerminatedError(Error):
    """SIGTERM has ended the job, which has saved."""


@dataclass
class Termination:
    is_requested: bool = False


@contextmanager
def sigterm_noted() -> Iterator[Termination]:
    termination = Termination()

    def note(*_: object) -> None:
        termination.is_requested = True
        # A DataLoader's workers have had it too, and its handler would raise during the last save.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    before = signal.signal(signal.SIGTERM, note)
    try:
        yield termination
    finally:
        signal.signal(signal.SIGTERM, before)


def fingerprints_of(files: Iterable[Path]) -> dict[str, str]:
    """By their paths from the job's folder. A copy of a file has the same, whatever its dates."""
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
                "its place; put the data back, or give [checkpoint] another dir"
            )


def name_of(path: Path) -> str:
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)


def _fingerprint(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            size, checksum = os.fstat(file.fileno()).st_size, xxhash.xxh3_64()
            length = _WHOLE_FILE_BYTES // _SAMPLES
            stride = max(length, (size - length) // (_SAMPLES - 1))
            for start in [*range(0, size, stride), max(size - length, 0)]:
                checksum.update(os.pread(file.fileno(), length, start))
    except OSError:
        return ""
    return f"{size}:{checksum.hexdigest()}"
