"""Restores a pipeline job's position in its data."""

import os
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tugline._base.errors import CheckpointError
from tugline._capture.batch import Batch
from tugline._capture.variables import bytes_of
from tugline._jobs.fingerprints import check_unchanged, fingerprints_of, name_of
from tugline._train.checkpoints.checkpoint import open_checkpoint, tree_in
from tugline._train.checkpoints.history import History
from tugline._train.checkpoints.plain_values import is_plain
from tugline._train.loading.loader import LazyBatch

_MAX_FILES = 1000
_NOT_DATA = (".py", ".pyc", ".so", ".toml", ".log", ".lock")


def scheduler_key(index: int) -> str:
    """Returns the key of a scheduler's state in a job's `extra`."""
    return f"scheduler {index}" if index else "scheduler"


class DataPosition:
    """A job resumes by drawing its batches again from the start, with the same random numbers.

    Its data files are those that [args] name, and those that Python opens to read, in the job's
    folder or in one that [args] names.
    """

    def __init__(self, history: History, args: Mapping[str, Any], outputs: list[Path]) -> None:
        """Call it before the job's entry, which may draw random numbers too."""
        self._outputs = [history.root, *outputs, Path(sys.prefix) / "lib"]
        self._opened: dict[Path, None] = {}
        self._written: set[Path] = set()
        self._is_watching = False
        self._files: dict[str, str] = {}
        self._drawn = xxhash.xxh3_64()
        self.folder = history.newest()
        # It is kept only until the pipeline has loaded it.
        self.checkpoint = None if self.folder is None else open_checkpoint(self.folder)
        self.saved: dict[str, Any] | None = None
        if self.folder is not None and self.checkpoint is not None:
            self.saved = tree_in(self.checkpoint, "extra")
            if not (isinstance(self.saved, dict) and "generators" in self.saved):
                raise CheckpointError(f"{self.folder} was not saved by a job, and has no position")
            self._files = self.saved["files"]
            check_unchanged(self.folder, self._files)
            _set_generators(self.saved["generators"])
        self._generators = _generators()
        texts = [each for v in args.values() for each in (v if isinstance(v, list) else [v])]
        named = [Path(text).absolute() for text in texts if isinstance(text, str) and text]
        self._opened |= dict.fromkeys(filter(os.path.isfile, named))
        self._folders = [Path.cwd(), *filter(os.path.isdir, named)]
        sys.addaudithook(self._on_audit_event)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False

    def follow(self, batches: Iterator[Any], steps_done: int) -> Iterator[tuple[Any, bytes]]:
        """Skips `steps_done` batches. Yields each later one with its digest, for `count`."""
        with self.watching():
            for batch in islice(batches, steps_done):
                self.count(_digest(batch))
        if self.saved is not None and self.saved["batches"] != self._drawn.hexdigest():
            warnings.warn(
                f"the first {steps_done} batches are not those that {self.folder} was trained on, "
                "so some examples may come twice; seed whatever makes them",
                stacklevel=1,
            )
        while True:
            with self.watching():
                following = list(islice(batches, 1))
            if not following:
                return
            yield following[0], _digest(following[0])

    def count(self, digest: bytes) -> None:
        self._drawn.update(digest)

    def extra(self, schedulers: list[Any]) -> dict[str, Any]:
        opened, self._opened = self._opened, {}
        fresh = [path for path in opened if name_of(path) not in self._files and path.is_file()]
        files = self._files | fingerprints_of(fresh)
        # What the job writes itself, such as a log, is not its data.
        written = set(map(name_of, list(self._written)))
        self._files = {name: mark for name, mark in files.items() if name not in written}
        extra: dict[str, Any] = {
            "generators": self._generators,
            "files": self._files,
            "batches": self._drawn.hexdigest(),
        }
        for index, scheduler in enumerate(schedulers or [None]):
            state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else {}
            # The entry recreates the rest of the state, such as its functions.
            extra[scheduler_key(index)] = {
                n: value for n, value in state.items() if is_plain(value)
            }
        return extra

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path = Path(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100, for its "..".
        if any(map(path.is_relative_to, self._outputs)):
            return
        if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
            if any(map(path.is_relative_to, self._folders)) or path in self._opened:
                self._written.add(path)
        elif (
            self._is_watching
            and len(self._opened) + len(self._files) < _MAX_FILES
            and path.suffix not in _NOT_DATA
            and any(map(path.is_relative_to, self._folders))
        ):
            self._opened[path] = None


def _digest(batch: Any) -> bytes:
    if isinstance(batch, LazyBatch):
        return xxhash.xxh3_64_digest(repr((batch.key, batch.indices)).encode())
    return xxhash.xxh3_64_digest(b"".join(map(bytes_of, Batch(batch).tensors.values())))


def _generators() -> list[Any]:
    return [torch.get_rng_state(), np.random.get_state(), random.getstate()]


def _set_generators(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
