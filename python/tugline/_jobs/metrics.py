"""Writes a job's metrics while it runs: as JSON lines, and for TensorBoard."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TextIO

from tugline._base.errors import ConfigError, Error


class Metrics(ExitStack):
    """Both outputs are optional. A job that can resume `appends`, so that earlier lines stay."""

    def __init__(self, lines: Path | None, tensorboard: Path | None, appends: bool) -> None:
        super().__init__()
        self._began = time.perf_counter()
        self._path, self._appends = lines, appends
        self._file: TextIO | None = None
        self._board = None if tensorboard is None else self.enter_context(_open_board(tensorboard))

    def record(self, part: str, step: int, figures: Mapping[str, Any]) -> None:
        numbers = {name: float(value) for name, value in figures.items() if value is not None}
        if self._board is not None:
            for name, value in numbers.items():
                self._board.add_scalar(f"{part}/{name}", value, step)
        if self._path is None:
            return
        own = {"part": part, "step": step, "seconds": time.perf_counter() - self._began}
        line: dict[str, object] = dict(own)
        for name, value in numbers.items():
            # A metric must not hide the line's own keys, and JSON has no NaN.
            key = f"{part}/{name}" if name in own else name
            line[key] = value if math.isfinite(value) else None
        self._write(self._path, json.dumps(line) + "\n")

    def _write(self, path: Path, text: str) -> None:
        try:
            # Open it only now, so that a job that fails at its start leaves an earlier file alone.
            if self._file is None:
                self._file = path.open("a" if self._appends else "w", buffering=1)
                self.callback(_close, self._file)
            self._file.write(text)
        except OSError as error:
            raise Error(f"cannot write to {path}: {error.strerror}") from None


def _close(file: TextIO) -> None:
    with suppress(OSError):  # Only what a failed write has left can fail here.
        file.close()


def _open_board(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("--tensorboard needs its package: pip install tensorboard") from None
    try:
        return SummaryWriter(str(folder), flush_secs=10)
    except OSError as error:
        raise ConfigError(f"--tensorboard cannot write to {folder}: {error.strerror}") from None
