"""A sparse table on disk: a manifest and pieces, as docs/tables.md describes them."""

import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import Tensor

from tugline._errors import CheckpointError, ConfigError
from tugline._files import checksum_of_json
from tugline._native import core
from tugline._sparse.options import table_keywords, table_options
from tugline._weights.files import stamp_of

MANIFEST = "table.json"
FORMAT = "tugline sparse table"
PIECE_NAME = re.compile(r"table-[0-9a-f]{8}-\d+\.safetensors")

_VERSION = 2
# No setting lets a row of this age outlast a shrink.
_DOOMED_DAYS = 2**31 - 1


@dataclass(frozen=True)
class Piece:
    file: str
    rows: int
    crc32: int


@dataclass(frozen=True)
class Delta:
    """What leads from one save to the next, in this order."""

    evicted: list[Piece]
    shrinks: int
    # Those of the shrinks, which a load may have overridden since.
    options: dict[str, Any]
    pieces: list[Piece]


@dataclass
class SavedTable:
    folder: Path
    keywords: dict[str, Any]
    rows: int
    pieces: list[Piece]
    deltas: list[Delta]
    # By file, from when its checksum was known to be right.
    stamps: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Checks the manifest. `restore` checks the pieces."""
        path = folder / MANIFEST
        try:
            manifest = json.loads(_read(path)[0])
            if manifest["format"] != FORMAT:
                raise CheckpointError(f"{path} does not describe a sparse table")
            if manifest["version"] not in (1, _VERSION):
                raise CheckpointError(
                    f"{path} has format version {manifest['version']!r}, and this tugline reads "
                    f"up to version {_VERSION}"
                )
            if manifest["version"] == 1 and "xxh3" not in manifest:
                manifest["deltas"] = []
            elif manifest.pop("xxh3") != checksum_of_json(manifest):
                raise ValueError("it is not as it was saved")
            deltas = [
                Delta(_listed(d["evicted"]), d["shrinks"], _keywords(d), _listed(d["pieces"]))
                for d in manifest["deltas"]
            ]
            pieces = _listed(manifest["pieces"])
            return cls(folder, _keywords(manifest), manifest["rows"], pieces, deltas)
        except KeyError as error:
            raise CheckpointError(f"{path} is damaged: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, RecursionError, ConfigError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None

    def manifest(self) -> bytes:
        manifest = {"format": FORMAT, "version": _VERSION, "options": self.keywords}
        manifest |= {"rows": self.rows, "pieces": list(map(asdict, self.pieces))}
        manifest |= {"deltas": list(map(asdict, self.deltas))}
        return (
            json.dumps(manifest | {"xxh3": checksum_of_json(manifest)}, indent=2) + "\n"
        ).encode()

    def all_pieces(self) -> Iterator[Piece]:
        yield from self.pieces
        for delta in self.deltas:
            yield from delta.evicted + delta.pieces

    def is_intact(self) -> bool:
        """Whether its files are still those that were written or restored."""
        with suppress(OSError):
            return all(
                stamp_of((self.folder / piece.file).stat()) == self.stamps.get(piece.file)
                for piece in self.all_pieces()
            )
        return False

    def restore(self, table: core.Table) -> None:
        width = table.widths()[0]
        for piece in self.pieces:
            table.restore(self._read_piece(piece, width))
        for delta in self.deltas:
            # Only a shrink evicts, so one follows, and takes these rows with it.
            for piece in delta.evicted:
                for keys in self._read_piece(piece, None)[0].split(max(1, 2**22 // width)):
                    days = torch.full(keys.shape, _DOOMED_DAYS, dtype=torch.int32)
                    table.restore([keys, days.new_zeros(len(keys), width).float(), days])
            for _ in range(delta.shrinks):
                table.shrink(table_options(delta.options))
            for piece in delta.pieces:
                table.restore(self._read_piece(piece, width))
        if (rows := table.size()["rows"]) != self.rows:
            raise CheckpointError(
                f"{self.folder / MANIFEST} is damaged: it counts {self.rows!r} rows, and its "
                f"pieces hold {rows} distinct keys"
            )
        table.mark_saved()

    def _read_piece(self, piece: Piece, width: int | None) -> list[Tensor]:
        """Without a `width`, it has only keys."""
        path = self.folder / piece.file
        data, self.stamps[piece.file] = _read(path)
        if zlib.crc32(data) != piece.crc32:
            raise CheckpointError(f"{path} is damaged: its checksum is not the one in {MANIFEST}")
        try:
            arrays = safetensors.numpy.load(data)
        except (SafetensorError, KeyError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None
        expected: dict[str, tuple[str, tuple[int, ...]]] = {"keys": ("uint64", (piece.rows,))}
        if width is not None:
            expected["rows"] = "float32", (piece.rows, width)
            expected["unseen_days"] = "int32", (piece.rows,)
        found = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        if found != expected:
            raise CheckpointError(f"{path} holds {found}, and {MANIFEST} calls for {expected}")
        arrays["keys"] = arrays["keys"].view(np.int64)
        return [
            torch.from_numpy(np.require(arrays[name], None, ["C", "A", "W"])) for name in expected
        ]


def piece_bytes(columns: list[Tensor]) -> bytes:
    arrays = dict(zip(("keys", "rows", "unseen_days"), map(Tensor.numpy, columns), strict=False))
    return safetensors.numpy.save(arrays | {"keys": arrays["keys"].view(np.uint64)})


def _listed(entries: list[dict[str, Any]]) -> list[Piece]:
    pieces = [Piece(**entry) for entry in entries]
    for piece in pieces:
        if not PIECE_NAME.fullmatch(piece.file):
            raise ValueError(f"{piece.file!r} is not the name of a piece")
    return pieces


def _keywords(entry: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(entry["options"])
    keywords = table_keywords(options.pop("dim"), options)
    if missing := keywords.keys() - entry["options"].keys():
        raise KeyError(min(missing))
    return keywords


def _read(path: Path) -> tuple[bytes, tuple[int, ...]]:
    try:
        with path.open("rb") as file:
            stamp = stamp_of(os.fstat(file.fileno()))
            return file.read(), stamp
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
