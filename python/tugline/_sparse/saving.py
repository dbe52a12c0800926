"""Saves a sparse table, whole or as a delta."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import CheckpointError
from tugline._base.native import core
from tugline._sparse.saved_table import (
    FORMAT,
    LAYOUT,
    MANIFEST,
    Delta,
    Piece,
    SavedTable,
    piece_tensors,
)
from tugline._storage.files import File
from tugline._storage.folder import FolderTransaction, folder_transaction
from tugline._storage.tensors import safetensors_chunks

_PIECE_BYTES = 16 << 20
# The most deltas and shrinks in a folder, since each makes a load slower.
_MAX_REPLAYED = 64


def save_table(
    table: core.Table, keywords: dict[str, Any], folder: Path, base: SavedTable | None
) -> SavedTable:
    """At every moment the folder holds its old table or the new one. Its other files stay.

    With a `base`, which must be the table as of its `mark_saved`, it may write only a delta.
    """
    with folder_transaction(folder, LAYOUT) as transaction:
        _check_replaceable(folder)
        saved = SavedTable(folder, keywords, table.size()["rows"], [], [])
        writer = _Writer(table, transaction, saved)
        if base is not None and _is_worth_a_delta(base, table.size()) and base.is_intact():
            writer.write_delta(base)
        else:
            writer.write_whole()
        transaction.commit(saved.manifest())
    return saved


class _Writer:
    def __init__(
        self, table: core.Table, transaction: FolderTransaction, empty: SavedTable
    ) -> None:
        self._table, self._transaction, self._saved = table, transaction, empty

    def write_whole(self) -> None:
        self._saved.pieces = self._write_pieces("ALL")

    def write_delta(self, base: SavedTable) -> None:
        def reused(pieces: list[Piece]) -> list[Piece]:
            return [
                self._listed(self._transaction.reuse(self._next_name(), base.files[p.file]), p.rows)
                for p in pieces
            ]

        saved = self._saved
        saved.pieces = reused(base.pieces)
        saved.deltas = [
            replace(delta, evicted=reused(delta.evicted), pieces=reused(delta.pieces))
            for delta in base.deltas
        ]
        size = self._table.size()
        if size["shrinks"] or size["changed_rows"]:
            evicted, changed = self._write_pieces("EVICTED"), self._write_pieces("CHANGED")
            saved.deltas.append(Delta(evicted, size["shrinks"], saved.keywords, changed))

    def _write_pieces(self, subject: str) -> list[Piece]:
        pieces = []
        for columns in dump_pieces(self._table, subject):
            file = self._transaction.write(
                self._next_name(), safetensors_chunks(piece_tensors(columns))
            )
            pieces.append(self._listed(file, len(columns[0])))
        return pieces

    def _next_name(self) -> str:
        return f"table-{self._transaction.id[:8]}-{len(self._saved.files):05}.safetensors"

    def _listed(self, file: File, rows: int) -> Piece:
        self._saved.files[file.path.name] = file
        return Piece(file.path.name, rows, file.checksum)


def _is_worth_a_delta(base: SavedTable, size: dict[str, int]) -> bool:
    """A delta is worthwhile while the files hold less than twice the table, and replay is short."""
    stored = sum(piece.rows for piece in base.all_pieces()) + size["changed_rows"]
    replayed = sum(1 + delta.shrinks for delta in base.deltas) + 1 + size["shrinks"]
    return stored < 2 * size["rows"] and replayed <= _MAX_REPLAYED


def dump_pieces(table: core.Table, subject: str) -> Iterator[list[Tensor]]:
    """Full pieces, however many shards it takes to fill one. `subject` is a `Dump.Subject`."""
    room = rows = max(1, _PIECE_BYTES // (12 + 4 * table.widths()[0]))
    parts: list[list[Tensor]] = []

    def joined() -> list[Tensor]:
        columns = [torch.cat(c) if len(c) > 1 else c[0] for c in zip(*parts, strict=True)]
        parts.clear()
        return columns

    for shard in range(len(table.place()["shards"])):
        first = 0
        while True:
            part, first = table.dump(shard, {"subject": subject, "first": first, "count": room})
            parts.append(part)
            if room := room - len(part[0]):
                break
            yield joined()
            room = rows
    if room < rows:
        yield joined()


def _check_replaceable(folder: Path) -> None:
    """Refuses a foreign table.json. A damaged one of ours is recognised by the pieces beside it."""
    path = folder / MANIFEST
    has_pieces = any(LAYOUT.owns(each.name) for each in folder.iterdir())
    if path.exists() and not has_pieces and not FORMAT.describes(path):
        raise CheckpointError(f"cannot save the table in {folder}: {path} is not a table's")
