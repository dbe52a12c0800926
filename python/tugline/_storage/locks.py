"""Locks on folders. They end with their process, and a forked child never holds one."""

import fcntl
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tugline._base.errors import CheckpointError
from tugline._storage.files import sync

_CLAIM = ".tugline-lock"

_open_locks: set["_Lock"] = set()
# A fork must not fall between the opening of a descriptor and its entry above.
_forking = threading.RLock()


class _Lock:
    def __init__(self, path: Path, flags: int) -> None:
        self._path = path
        with _forking:
            self.descriptor = os.open(path, flags, 0o666)
            _open_locks.add(self)

    def acquire(self, operation: int) -> bool:
        """Returns False if the call may not wait and another process holds the lock."""
        try:
            fcntl.flock(self.descriptor, operation)
        except OSError as error:  # Not every file system has locks.
            return not isinstance(error, BlockingIOError)
        return True

    def is_in_place(self) -> bool:
        """Whether the path still names the locked file, which its last holder may have removed."""
        with suppress(OSError):
            return self in _open_locks and os.path.samestat(
                os.fstat(self.descriptor), self._path.stat()
            )
        return False

    def close(self) -> None:
        with _forking:
            if self in _open_locks:
                _open_locks.remove(self)
                # A child that has only just been forked still has the descriptor.
                self.acquire(fcntl.LOCK_UN)
                os.close(self.descriptor)


def _drop_inherited() -> None:
    """Closes a child's copies without unlocking, which would unlock them for the parent too."""
    while _open_locks:
        os.close(_open_locks.pop().descriptor)
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_drop_inherited
)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Takes a shared lock, which blocks writers."""
    try:
        lock = _Lock(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:  # The block's own reading then says why.
        lock = None
    try:
        if lock is not None:
            lock.acquire(fcntl.LOCK_SH)
        yield
    finally:
        if lock is not None:
            lock.close()


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Takes an exclusive lock. Folders that it creates are removed again if they stay empty."""
    while True:
        made = _make(folder)
        with closing(_Lock(folder, os.O_RDONLY | os.O_DIRECTORY)) as lock:
            lock.acquire(fcntl.LOCK_EX)
            if lock.is_in_place():
                try:
                    yield
                finally:
                    _remove_empty(made)
                return


class FolderLock:
    """Keeps other jobs out of a folder for as long as this one lives.

    It locks a file, because NFS tells other hosts of those locks and not of a folder's.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / _CLAIM
        self._lock: _Lock | None = None
        self._made: list[Path] = []
        self.renew()

    def renew(self) -> None:
        """The folder may have been removed or moved since, and another job may have a new one."""
        try:
            while self._lock is None or not self._lock.is_in_place():
                self.close()
                self._made = _make(self._folder)
                self._lock = self._acquire()
        except OSError as error:
            raise CheckpointError(f"cannot save in {self._folder}: {error.strerror}") from None

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is None:
            return
        with closing(lock), suppress(OSError):
            if lock.is_in_place():
                self._path.unlink()
                _remove_empty(self._made)

    def _acquire(self) -> _Lock:
        lock = _Lock(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        own = f"process {os.getpid()} on {socket.gethostname()}"
        if not lock.acquire(fcntl.LOCK_EX | fcntl.LOCK_NB):
            with closing(lock):
                holder = os.read(lock.descriptor, 300).decode(errors="replace")
            if holder == own:
                remedy = "a pipeline of this process; close that one first"
            else:
                remedy = f"another job ({holder or 'it is just starting'}); let that one end"
            raise CheckpointError(f"{self._folder} is in use by {remedy}, or name another folder")
        # The name only helps a message, so a full disk must not keep the job from resuming.
        with suppress(OSError):
            os.ftruncate(lock.descriptor, 0)
            os.write(lock.descriptor, own.encode())
        return lock


def _make(folder: Path) -> list[Path]:
    """Returns the folders that were missing, the innermost first."""
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    folder.mkdir(parents=True, exist_ok=True)
    for path in made:
        sync(path.parent)
    return made


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for path in folders:
            path.rmdir()
