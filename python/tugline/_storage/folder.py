"""Writes a folder atomically: it holds its old contents or its new ones at every moment.

No file is ever changed. New ones get new names, and replacing the manifest commits the save.
What the manifest does not list is then removed, and files that are not ours are left alone.
"""

import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tugline._base.errors import CheckpointError, Error
from tugline._storage.files import Chunks, File, stamp_at, stamp_of, sync
from tugline._storage.locks import writing

# The temporary name of a file that will replace an existing one.
_STAGED = re.compile(r"\.tugline-staged-[0-9a-f]{16}-\d+")


@dataclass(frozen=True)
class Layout:
    """One kind of folder."""

    # For messages, such as "the table".
    subject: str
    manifest: str
    # A regular expression for the relative paths of all files and folders that a save makes.
    owned: str
    # The entries of a folder that its manifest needs. It raises an `Error` if that is damaged.
    listed_in: Callable[[Path], Collection[str]]

    def owns(self, name: str) -> bool:
        return bool(re.fullmatch(self.owned, name) or _STAGED.fullmatch(name))


class FolderTransaction:
    """The files of one save, which take effect at `commit`."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.folder, self._layout = folder, layout
        # Random hexadecimal digits, for names that no other save has.
        self.id = secrets.token_hex(8)
        self._files: list[File] = []
        self._made: list[Path] = []

    def write(self, name: str, chunks: Chunks) -> File:
        self._files.append(File.write(self._new(name), chunks))
        return self._files[-1]

    def reuse(self, name: str, file: File) -> File:
        """Adds a file of an earlier save. One that is already in this folder keeps its name."""
        is_here = file.path.parent.samefile(self.folder)
        self._files.append(file if is_here else file.shared_as(self._new(name)))
        return self._files[-1]

    def reserve(self, name: str) -> Path:
        """Returns the path of a file that another process may write. `adopt` must follow that."""
        return self._new(name)

    def adopt(self, path: Path, size: int, checksum: str) -> File:
        """Raises an OSError unless this process can read all that the other has written."""
        with path.open("rb") as opened:
            status = os.fstat(opened.fileno())
        if status.st_size != size:
            raise OSError(f"{path} has {status.st_size} bytes, and should have {size}")
        self._files.append(File(path, size, checksum, stamp_of(status)))
        return self._files[-1]

    def make_folder(self, name: str) -> Path:
        path = self._new(name)
        path.mkdir()
        return path

    def commit(self, manifest: bytes) -> None:
        staged = self.write(self._staged_name(), [manifest])
        # Where locks do not reach other hosts, a save there may have cleaned up.
        for file in self._files:
            if not file.path.exists():
                raise CheckpointError(f"{file.path} was removed while it was being saved")
        for folder in (*filter(Path.is_dir, self._made), self.folder):
            sync(folder)
        self._files.clear()
        self._switch(staged, self._layout.manifest)

    def publish(self, name: str, file: File) -> None:
        """Also gives a file a name that other tools expect, replacing any such file atomically."""
        self._switch(file.shared_as(self._new(self._staged_name())), name)

    def discard(self) -> None:
        for path in self._made:
            _remove(path, self.folder, self._layout)

    def _switch(self, staged: File, name: str) -> None:
        sync(staged.path.replace(self.folder / name).parent)

    def _staged_name(self) -> str:
        return f".tugline-staged-{self.id}-{len(self._made)}"

    def _new(self, name: str) -> Path:
        assert self._layout.owns(name), name
        self._made.append(self.folder / name)
        return self._made[-1]


@contextmanager
def folder_transaction(folder: Path, layout: Layout) -> Iterator[FolderTransaction]:
    """Locks the folder for one save. Unless the block commits, the folder is left as it was."""
    try:
        with writing(folder):
            # What killed saves have left may be what fills the disk.
            _remove_unlisted(folder, layout)
            transaction, before = (
                FolderTransaction(folder, layout),
                stamp_at(folder / layout.manifest),
            )
            try:
                yield transaction
            finally:
                # Check the manifest on disk, since Ctrl-C may arrive right after the commit.
                if stamp_at(folder / layout.manifest) == before:
                    transaction.discard()
                _remove_unlisted(folder, layout)
    except OSError as error:
        cause = error.strerror or error
        raise CheckpointError(f"cannot save {layout.subject} in {folder}: {cause}") from None


def remove(folder: Path, layout: Layout) -> None:
    """Removes a save as far as possible. The folder stays if it holds other files."""
    with suppress(OSError), writing(folder):
        (folder / layout.manifest).unlink(missing_ok=True)
        _remove_unlisted(folder, layout)
        folder.rmdir()


def _remove_unlisted(folder: Path, layout: Layout) -> None:
    """Removes our files that the manifest does not list, or nothing if the manifest is damaged."""
    with suppress(OSError, Error):
        listed = layout.listed_in(folder) if os.path.lexists(folder / layout.manifest) else ()
        for path in list(folder.iterdir()):
            if path.name not in listed:
                _remove(path, folder, layout)


def _remove(path: Path, folder: Path, layout: Layout) -> None:
    if not (layout.owns(str(path.relative_to(folder))) or _STAGED.fullmatch(path.name)):
        return
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        for inner in list(path.iterdir()):
            _remove(inner, folder, layout)
        path.rmdir()
