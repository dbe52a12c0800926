"""What the writers of folders share."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's entries, are on the disk."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def obstacle_to_writing(folder: Path) -> Path | None:
    """The nearest path on the way to it that exists, unless files can be made there."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return None if os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir() else nearest


def checksum_of_json(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


@contextmanager
def made_for_now(folder: Path) -> Iterator[None]:
    """The folders that it has to make last only if the block leaves something in them."""
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
        for path in new_folders:
            sync(path.parent)
    finally:
        for path in new_folders:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other writers that lock it waiting."""
    with _opened(folder) as descriptor:
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
