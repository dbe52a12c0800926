"""Single files: durable writes, and detection of changes."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TextIO

import xxhash

from tugline._base.errors import CheckpointError, Error

CHUNK_BYTES = 4 << 20

Chunks = Iterable[bytes | memoryview]


@dataclass(frozen=True)
class File:
    """An immutable file, which folders may therefore share."""

    path: Path
    size: int
    checksum: str
    # The file's `stamp_of` when its checksum was last verified.
    stamp: tuple[int, ...]

    @classmethod
    def write(cls, path: Path, chunks: Chunks) -> Self:
        checksum = xxhash.xxh3_64()
        with path.open("xb") as file:
            for chunk in chunks:
                checksum.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        status = path.stat()
        return cls(path, status.st_size, checksum.hexdigest(), stamp_of(status))

    @classmethod
    def verify(cls, path: Path, size: int, checksum: str) -> Self:
        """Raises a CheckpointError unless the file is as it was saved."""
        found = xxhash.xxh3_64()
        with reporting_reads(path), path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_size != size:
                raise CheckpointError(
                    f"{path} has {status.st_size} bytes, and was saved with {size}"
                )
            while chunk := file.read(CHUNK_BYTES):
                found.update(chunk)
        check_checksum(path, found.hexdigest(), checksum)
        return cls(path, size, checksum, stamp_of(status))

    @classmethod
    def read(cls, path: Path) -> tuple[Self, bytes]:
        with reporting_reads(path), path.open("rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
        return cls(path, len(data), checksum_of(data), stamp_of(status)), data

    def shared_as(self, path: Path) -> Self:
        try:
            path.hardlink_to(self.path)
        except OSError:  # Not every file system has links.
            sync(shutil.copyfile(self.path, path))
        return replace(self, path=path, stamp=stamp_of(path.stat()))

    def is_intact(self) -> bool:
        return stamp_at(self.path) == self.stamp


def checksum_of(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def check_checksum(path: Path, found: object, saved: object) -> None:
    if found != saved:
        raise CheckpointError(f"{path} has been altered: its checksum is not the saved one")


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Returns a signature that changes when the file does."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def stamp_at(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        return stamp_of(path.stat())
    return None


@contextmanager
def reporting_reads(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from None


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def obstacle_to_writing(folder: Path) -> Path | None:
    """Returns the nearest existing ancestor of `folder`, unless files can be created there."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return None if os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir() else nearest


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Replaces a file atomically. A pipe or a device is written directly."""
    try:
        if path.exists() and not path.is_file():
            with path.open("w", encoding="utf-8", newline="") as file:
                yield file
            return
        target = path.resolve()
        temporary = target.with_name(f".tugline-{secrets.token_hex(8)}")
        try:
            with temporary.open("x", encoding="utf-8", newline="") as file:
                if target.exists():
                    temporary.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {path}: {error.strerror}") from None
