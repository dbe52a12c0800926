"""Saves a sparse table, whole or as a delta.

No file is ever changed. New ones get new names, and replacing the manifest is the whole switch.
"""

import os
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tugline._errors import CheckpointError
from tugline._files import link_or_copy, locked, made_for_now, sync
from tugline._native import core
from tugline._sparse.saved_table import (
    FORMAT,
    MANIFEST,
    PIECE_NAME,
    Delta,
    Piece,
    SavedTable,
    piece_bytes,
)
from tugline._weights.files import stamp_of

_PIECE_BYTES = 16 << 20
# Deltas and their shrinks, each of which makes a load longer.
_MAX_REPLAYED = 64
_DRAFT_NAME = re.compile(r"table-[0-9a-f]{8}\.partial")


def save_table(
    table: core.Table, keywords: dict[str, Any], folder: Path, base: SavedTable | None
) -> SavedTable:
    """At every moment the folder holds its old table or the new one. Its other files stay.

    With a `base`, which must be the table as of its `mark_saved`, it may write only a delta.
    """
    try:
        with made_for_now(folder), locked(folder):
            _check_replaceable(folder)
            draft = _Draft(table, SavedTable(folder, keywords, table.size()["rows"], [], []))
            try:
                # What killed saves have left may be what fills the disk.
                _remove_unlisted(folder, draft.stem)
                if base is not None and _is_worth_a_delta(base, table.size()) and base.is_intact():
                    draft.write_delta(base)
                else:
                    draft.write_whole()
                return draft.commit()
            finally:
                with suppress(OSError):
                    _remove_unlisted(folder, draft.stem)
    except OSError as error:
        raise CheckpointError(f"cannot save the table in {folder}: {error}") from None


def remove_table(folder: Path) -> None:
    """As far as it can. The folder stays if it holds other files."""
    with suppress(OSError):
        (folder / MANIFEST).unlink(missing_ok=True)
        for path in _own_files(folder):
            path.unlink()
        folder.rmdir()


class _Draft:
    def __init__(self, table: core.Table, empty: SavedTable) -> None:
        self.stem = f"table-{secrets.token_hex(4)}"
        self._table, self._saved, self._folder = table, empty, empty.folder

    def write_whole(self) -> None:
        self._saved.pieces = self._write_pieces("ALL")

    def write_delta(self, base: SavedTable) -> None:
        def reused(pieces: list[Piece]) -> list[Piece]:
            return [self._reuse(base.folder, piece) for piece in pieces]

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

    def commit(self) -> SavedTable:
        path = self._folder / f"{self.stem}.partial"
        _write(path, self._saved.manifest())
        sync(self._folder)
        path.replace(self._folder / MANIFEST)
        sync(self._folder)
        return self._saved

    def _write_pieces(self, subject: str) -> list[Piece]:
        pieces = []
        for columns in _dump(self._table, subject):
            path, data = self._next_path(), piece_bytes(columns)
            _write(path, data)
            pieces.append(self._noted(Piece(path.name, len(columns[0]), zlib.crc32(data))))
        return pieces

    def _reuse(self, source: Path, piece: Piece) -> Piece:
        """By a link, where the file system has those."""
        if not source.samefile(self._folder):
            path = self._next_path()
            link_or_copy(source / piece.file, path)
            piece = replace(piece, file=path.name)
        return self._noted(piece)

    def _next_path(self) -> Path:
        return self._folder / f"{self.stem}-{len(self._saved.stamps):05}.safetensors"

    def _noted(self, piece: Piece) -> Piece:
        self._saved.stamps[piece.file] = stamp_of((self._folder / piece.file).stat())
        return piece


def _is_worth_a_delta(base: SavedTable, size: dict[str, int]) -> bool:
    """So that the files hold less than twice the table."""
    stored = sum(piece.rows for piece in base.all_pieces()) + size["changed_rows"]
    replayed = sum(1 + delta.shrinks for delta in base.deltas) + 1 + size["shrinks"]
    return stored < 2 * size["rows"] and replayed <= _MAX_REPLAYED


def _dump(table: core.Table, subject: str) -> Iterator[list[Tensor]]:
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


def _write(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _own_files(folder: Path) -> list[Path]:
    names = PIECE_NAME, _DRAFT_NAME
    return [path for path in folder.iterdir() if any(name.fullmatch(path.name) for name in names)]


def _check_replaceable(folder: Path) -> None:
    """A damaged manifest is known by the pieces beside it."""
    path = folder / MANIFEST
    if path.exists() and not _own_files(folder):
        with path.open("rb") as file:
            if FORMAT.encode() not in file.read(1024):
                raise CheckpointError(f"cannot save the table in {folder}: {path} is not a table's")


def _remove_unlisted(folder: Path, stem: str) -> None:
    """What a damaged manifest may list stays, unless it has the `stem` of this save."""
    unlisted = _own_files(folder)
    if os.path.lexists(folder / MANIFEST):
        try:
            listed = {piece.file for piece in SavedTable.read(folder).all_pieces()}
            unlisted = [path for path in unlisted if path.name not in listed]
        except CheckpointError:
            # Once the draft has replaced it, a manifest that cannot be read may be this save's.
            is_ours = stem.encode() in (folder / MANIFEST).read_bytes()
            unlisted = [path for path in unlisted if path.name.startswith(stem) and not is_ours]
    for path in unlisted:
        path.unlink(missing_ok=True)
