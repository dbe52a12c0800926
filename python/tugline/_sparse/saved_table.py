"""A sparse table on disk: a manifest and pieces, as docs/tables.md describes them."""

import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import Tensor

from tugline._base.errors import CheckpointError, ConfigError
from tugline._base.native import core
from tugline._sparse.options import table_keywords, table_options
from tugline._storage.files import File, check_checksum
from tugline._storage.folder import Layout
from tugline._storage.manifest import Format

MANIFEST = "table.json"
FORMAT = Format("tugline sparse table", 3, checked_since=2)

_PIECE_NAME = r"table-[0-9a-f]{8}-\d+\.safetensors"
_OWNED = rf"{_PIECE_NAME}|table-[0-9a-f]{{8}}\.partial"
# All that is in a table's folder, for the layouts that have one inside theirs.
CONTENTS = rf"(/(table\.json|{_OWNED}))?"
LAYOUT = Layout(
    "the table",
    MANIFEST,
    _OWNED,
    lambda folder: {piece.file for piece in SavedTable.read(folder).all_pieces()},
)

# No setting lets a row of this age survive a shrink.
_EVICTION_AGE = 2**31 - 1


@dataclass(frozen=True)
class Piece:
    file: str
    rows: int
    # Up to version 2, this is a CRC-32.
    xxh3: str | int


@dataclass(frozen=True)
class Delta:
    """The changes from one save to the next, which are applied in the order of these fields."""

    evicted: list[Piece]
    shrinks: int
    # The options of the shrinks, which a load may have overridden since.
    options: dict[str, Any]
    pieces: list[Piece]


@dataclass
class SavedTable:
    folder: Path
    keywords: dict[str, Any]
    rows: int
    pieces: list[Piece]
    deltas: list[Delta]
    # The files that it has written or restored, by name.
    files: dict[str, File] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Checks the manifest. `restore` checks the pieces."""
        path = folder / MANIFEST
        manifest = FORMAT.read(path)
        try:
            checksum = "xxh3" if manifest["version"] >= 3 else "crc32"

            def listed(entries: list[dict[str, Any]]) -> list[Piece]:
                return [
                    Piece(_name(each["file"]), each["rows"], each[checksum]) for each in entries
                ]

            deltas = [
                Delta(listed(d["evicted"]), d["shrinks"], _keywords(d), listed(d["pieces"]))
                for d in manifest.get("deltas", ())
            ]
            pieces = listed(manifest["pieces"])
            return cls(folder, _keywords(manifest), manifest["rows"], pieces, deltas)
        except KeyError as error:
            raise CheckpointError(f"{path} is damaged: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, ConfigError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None

    def manifest(self) -> bytes:
        fields = {"options": self.keywords, "rows": self.rows}
        fields |= {"pieces": list(map(asdict, self.pieces))}
        return FORMAT.encode(fields | {"deltas": list(map(asdict, self.deltas))})

    def all_pieces(self) -> Iterator[Piece]:
        yield from self.pieces
        for delta in self.deltas:
            yield from delta.evicted + delta.pieces

    def is_intact(self) -> bool:
        """Whether its files are still those that were written or restored."""
        return all(self.files[piece.file].is_intact() for piece in self.all_pieces())

    def restore(self, table: core.Table) -> None:
        width = table.widths()[0]
        for piece in self.pieces:
            table.restore(self._read_piece(piece, width))
        for delta in self.deltas:
            # Only a shrink evicts rows, so one follows, and it removes these.
            for piece in delta.evicted:
                mark_for_eviction(table, self._read_piece(piece, None)[0])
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
        file, data = File.read(path)
        found_sum = zlib.crc32(data) if isinstance(piece.xxh3, int) else file.checksum
        check_checksum(path, found_sum, piece.xxh3)
        self.files[piece.file] = file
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


def mark_for_eviction(table: core.Table, all_keys: Tensor) -> None:
    """Makes the next shrink evict the rows of these keys."""
    width = table.widths()[0]
    for keys in all_keys.split(max(1, 2**22 // width)):
        days = torch.full(keys.shape, _EVICTION_AGE, dtype=torch.int32)
        table.restore([keys, days.new_zeros(len(keys), width).float(), days])


def piece_tensors(columns: list[Tensor]) -> dict[str, Tensor]:
    tensors = dict(zip(("keys", "rows", "unseen_days"), columns, strict=False))
    return tensors | {"keys": tensors["keys"].view(torch.uint64)}


def _name(file: str) -> str:
    if not re.fullmatch(_PIECE_NAME, file):
        raise ValueError(f"{file!r} is not the name of a piece")
    return file


def _keywords(entry: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(entry["options"])
    keywords = table_keywords(options.pop("dim"), options)
    if missing := keywords.keys() - entry["options"].keys():
        raise KeyError(min(missing))
    return keywords
