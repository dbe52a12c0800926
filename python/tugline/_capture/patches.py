"""Replaces attributes of torch's and the user's classes while a capture lasts.

Other threads see the replacements too, so each must do what the original does unless its own thread
is recording.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType

_one_capture_at_a_time = threading.RLock()
# The owner, the name, the original and the replacement.
_patches: list[tuple[object, str, object, object]] = []


@contextmanager
def undone_afterwards() -> Iterator[None]:
    with _one_capture_at_a_time:
        earlier = len(_patches)
        try:
            yield
        finally:
            _undo_all_but(earlier)


def _end_other_threads_capture() -> None:
    """Undoes the patches in a forked child, which lacks the thread that would undo them."""
    global _one_capture_at_a_time
    if _one_capture_at_a_time.acquire(blocking=False):
        _one_capture_at_a_time.release()
    else:
        _one_capture_at_a_time = threading.RLock()
        _undo_all_but(0)


os.register_at_fork(after_in_child=_end_other_threads_capture)


def _undo_all_but(count: int) -> None:
    while len(_patches) > count:
        owner, name, original, _ = _patches.pop()
        setattr(owner, name, original)


def replace(owner: object, name: str, replacement: object) -> None:
    _patches.append((owner, name, vars(owner)[name], replacement))
    setattr(owner, name, replacement)


def replace_code(function: FunctionType, code: CodeType) -> None:
    _patches.append((function, "__code__", function.__code__, code))
    function.__code__ = code


@contextmanager
def suspended() -> Iterator[None]:
    """Restores the originals while the user's code is scanned or pickled."""
    for owner, name, original, _ in reversed(_patches):
        setattr(owner, name, original)
    try:
        yield
    finally:
        for owner, name, _, replacement in _patches:
            setattr(owner, name, replacement)
