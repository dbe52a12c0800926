"""What the writers of files and folders share."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import xxhash

from tugline._errors import Error


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's entries, are on the disk."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Not every file system has links.
        sync(shutil.copyfile(source, target))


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
def replacing(path: Path) -> Iterator[TextIO]:
    """The file appears whole or not at all. A pipe or a device is written as it is."""
    try:
        if path.exists() and not path.is_file():
            with path.open("w", encoding="utf-8", newline="") as file:
                yield file
            return
        target = path.resolve()
        draft = target.with_name(f".tugline-{secrets.token_hex(8)}")
        try:
            with draft.open("x", encoding="utf-8", newline="") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {path}: {error.strerror}") from None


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
