"""A sparse table on disk: a manifest and pieces, as docs/tables.md describes them."""

import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import Tensor

from tugline._errors import CheckpointError, ConfigError
from tugline._files import sync
from tugline._native import core
from tugline._table_options import table_keywords

MANIFEST = "table.json"

_FORMAT = "tugline sparse table"
_VERSION = 1
_PIECE_BYTES = 16 << 20
_PIECE_NAME = re.compile(r"table-[0-9a-f]{8}-\d+\.safetensors")
_DRAFT_NAME = re.compile(r"table-[0-9a-f]{8}\.partial")


@dataclass(frozen=True)
class _Piece:
    file: str
    rows: int
    crc32: int


def save_table(table: core.Table, keywords: Mapping[str, Any], folder: Path) -> None:
    """At every moment the folder holds its old table or the new one. Its other files stay."""
    # The new pieces have names of their own, so replacing the manifest is the whole switch.
    stem = f"table-{secrets.token_hex(4)}"
    draft = folder / f"{stem}.partial"
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            pieces = [
                _write_piece(folder / f"{stem}-{number:05}.safetensors", *dumped)
                for number, dumped in enumerate(_dump(table))
            ]
            manifest = {"format": _FORMAT, "version": _VERSION, "options": dict(keywords)}
            manifest |= {"rows": sum(p.rows for p in pieces), "pieces": list(map(asdict, pieces))}
            _write(draft, json.dumps(manifest, indent=2).encode() + b"\n")
            sync(folder)
        except BaseException:
            with suppress(OSError):
                for path in list(folder.glob(f"{stem}*")):
                    path.unlink()
                if is_new:
                    folder.rmdir()
            raise
        draft.replace(folder / MANIFEST)
        sync(folder)
    except OSError as error:
        raise CheckpointError(f"cannot save the table in {folder}: {error}") from None
    # Also what saves that were killed have left.
    with suppress(OSError):
        for path in list(folder.iterdir()):
            is_ours = _PIECE_NAME.fullmatch(path.name) or _DRAFT_NAME.fullmatch(path.name)
            if is_ours and not path.name.startswith(stem):
                path.unlink()


def _dump(table: core.Table) -> Iterator[list[Tensor]]:
    rows = max(1, _PIECE_BYTES // (12 + 4 * table.widths()[0]))
    for shard in range(len(table.place()["shards"])):
        first = 0
        while len((dumped := table.dump(shard, first, rows))[0]):
            first += len(dumped[0])
            yield dumped


def _write_piece(path: Path, keys: Tensor, rows: Tensor, days: Tensor) -> _Piece:
    data = safetensors.numpy.save(
        {"keys": keys.numpy().view(np.uint64), "rows": rows.numpy(), "unseen_days": days.numpy()}
    )
    _write(path, data)
    return _Piece(path.name, len(keys), zlib.crc32(data))


def _write(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class SavedTable:
    """A folder whose manifest has been read and checked."""

    def __init__(self, folder: Path) -> None:
        self._path = path = folder / MANIFEST
        try:
            manifest = json.loads(_read(path))
            if manifest["format"] != _FORMAT:
                raise CheckpointError(f"{path} does not describe a sparse table")
            if manifest["version"] != _VERSION:
                raise CheckpointError(
                    f"{path} has format version {manifest['version']!r}, and this tugline reads "
                    f"version {_VERSION}"
                )
            options = dict(manifest["options"])
            self.keywords = table_keywords(options.pop("dim"), options)
            if missing := self.keywords.keys() - manifest["options"].keys():
                raise KeyError(min(missing))
            self._rows = manifest["rows"]
            self._pieces = [_Piece(**piece) for piece in manifest["pieces"]]
            for piece in self._pieces:
                if not _PIECE_NAME.fullmatch(piece.file):
                    raise ValueError(f"{piece.file!r} is not the name of a piece")
        except KeyError as error:
            raise CheckpointError(f"{path} is damaged: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, RecursionError, ConfigError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None

    def restore(self, table: core.Table) -> None:
        for piece in self._pieces:
            table.restore(self._read_piece(piece, table.widths()[0]))
        if (rows := table.size()["rows"]) != self._rows:
            raise CheckpointError(
                f"{self._path} is damaged: it counts {self._rows!r} rows, and its pieces hold "
                f"{rows} distinct keys"
            )

    def _read_piece(self, piece: _Piece, width: int) -> list[Tensor]:
        path = self._path.with_name(piece.file)
        data = _read(path)
        if zlib.crc32(data) != piece.crc32:
            raise CheckpointError(f"{path} is damaged: its checksum is not the one in {MANIFEST}")
        try:
            arrays = safetensors.numpy.load(data)
        except (SafetensorError, KeyError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None
        expected = {
            "keys": ("uint64", (piece.rows,)),
            "rows": ("float32", (piece.rows, width)),
            "unseen_days": ("int32", (piece.rows,)),
        }
        found = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        if found != expected:
            raise CheckpointError(f"{path} holds {found}, and {MANIFEST} calls for {expected}")
        arrays["keys"] = arrays["keys"].view(np.int64)
        return [
            torch.from_numpy(np.require(arrays[name], None, ["C", "A", "W"])) for name in expected
        ]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
