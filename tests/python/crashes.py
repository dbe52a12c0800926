"""What a crash or a full disk would leave of a save."""

import resource
import shutil
import signal
import sys
from contextlib import contextmanager

_CHANGES_FILES = {"open", "write", "fsync", "replace", "unlink", "link", "mkdir", "rmdir"}


@contextmanager
def crashes_of(folder, copies):
    """Gives a list of copies of the folder: each state in which kill -9 could have left it."""
    states, seen = [], set()

    def look(_, event, function):
        if event != "c_return" or function.__name__ not in _CHANGES_FILES:
            return
        files = (path for path in folder.rglob("*") if path.is_file())
        state = frozenset((path, path.stat().st_size, path.stat().st_ino) for path in files)
        if state not in seen:
            seen.add(state)
            states.append(shutil.copytree(folder, copies / str(len(states))))

    sys.setprofile(look)
    try:
        yield states
    finally:
        sys.setprofile(None)


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def each_damage(path):
    """Removes the file, cuts it short and alters it, in turn. Then it is as it was."""
    data = path.read_bytes()
    digit = max(data.rfind(b'"seed": '), data.rfind(b'"steps": '))
    altered = data[:-1] + bytes([data[-1] ^ 1])
    if path.suffix == ".json" and digit >= 0:
        # It is still JSON, and makes sense.
        digit = data.index(b" ", digit) + 1
        altered = data[:digit] + (b"8" if data[digit] == ord("7") else b"7") + data[digit + 1 :]
    for damaged in (None, data[: len(data) // 2], altered):
        path.unlink(missing_ok=True)
        if damaged is not None:
            path.write_bytes(damaged)
        yield
    path.write_bytes(data)
