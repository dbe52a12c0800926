"""A checkpoint's folder: safetensors files, tables, and a manifest. See docs/checkpoints.md."""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tugline._base.errors import CheckpointError
from tugline._sparse import saved_table
from tugline._sparse.table import SparseTable
from tugline._storage.files import File, reporting_reads
from tugline._storage.folder import FolderTransaction, Layout, folder_transaction
from tugline._storage.locks import reading
from tugline._storage.manifest import Format
from tugline._storage.tensors import DTYPE_NAMES, safetensors_chunks

MANIFEST = "tugline-manifest.json"

_FORMAT = Format("tugline checkpoint", 2)
# A file's tensors stay in memory until the file is written.
_FILE_BYTES = 128 << 20
_ENTRY = r"[a-z]+-tugline-[0-9a-f]{12}-\d{5,}\.(safetensors|transaction)|tugline-table-[0-9a-f]{12}"

LAYOUT = Layout(
    "a checkpoint",
    MANIFEST,
    rf"({_ENTRY}){saved_table.CONTENTS}",
    lambda folder: _entries_of(read_manifest(folder)),
)


class CheckpointTransaction:
    """A checkpoint that is being written. A part is a set of tensors by key."""

    def __init__(self, transaction: FolderTransaction) -> None:
        self._transaction = transaction
        self._waiting: dict[str, dict[str, Tensor]] = {}
        self._waiting_bytes = 0
        self._keys: set[tuple[str, str]] = set()
        self._tables: dict[str, str] = {}
        self.files: dict[str, list[File]] = {}

    def add(self, part: str, key: str, tensor: Tensor) -> str:
        """Returns the key, made unique. The tensor must not change before `commit`."""
        if tensor.dtype not in DTYPE_NAMES:
            raise CheckpointError(f"{key} is {tensor.dtype}, which a checkpoint cannot hold")
        key = key.encode(errors="backslashreplace").decode()
        while (part, key) in self._keys:
            key += "'"
        self._keys.add((part, key))
        self._waiting.setdefault(part, {})[key] = tensor
        self._waiting_bytes += tensor.nbytes
        if self._waiting_bytes >= _FILE_BYTES:
            self.flush()
        return key

    def add_table(self, key: str, table: SparseTable) -> None:
        """Writes the table's rows at once, as a delta."""
        self._tables[key] = f"tugline-table-{secrets.token_hex(6)}"
        table.save(self._transaction.make_folder(self._tables[key]), delta=True)

    def reuse(self, part: str, file: File) -> None:
        self.files.setdefault(part, []).append(self._transaction.reuse(self._next_name(part), file))

    def flush(self) -> None:
        for part, tensors in self._waiting.items():
            file = self._transaction.write(self._next_name(part), safetensors_chunks(tensors))
            self.files.setdefault(part, []).append(file)
        self._waiting, self._waiting_bytes = {}, 0

    def commit(self, kind: str, contents: dict[str, Any], written: int | None = None) -> int:
        """`contents` is any JSON. Returns `written`, which is by default the time in ns."""
        self.flush()
        written = written or time.time_ns()
        files = [
            {"name": file.path.name, "part": part, "bytes": file.size, "xxh3": file.checksum}
            for part, each in self.files.items()
            for file in each
        ]
        manifest = {"kind": kind, "written": written, "files": files, "tables": self._tables}
        self._transaction.commit(_FORMAT.encode(manifest | {"contents": contents}, indent=None))
        return written

    def _next_name(self, part: str) -> str:
        count = sum(map(len, self.files.values()))
        return f"{part}-tugline-{self._transaction.id[:12]}-{count:05}.safetensors"


@contextmanager
def checkpoint_transaction(folder: Path) -> Iterator[CheckpointTransaction]:
    """Unless the block commits the transaction, the folder is left as it was."""
    with folder_transaction(folder, LAYOUT) as transaction:
        yield CheckpointTransaction(transaction)


def amend(folder: Path, contents: dict[str, Any]) -> None:
    """Replaces those entries of a checkpoint's contents."""
    with folder_transaction(folder, LAYOUT) as transaction:
        manifest = read_manifest(folder)
        del manifest["version"]
        manifest["contents"] |= contents
        transaction.commit(_FORMAT.encode(manifest, indent=None))


class Checkpoint:
    """A verified checkpoint, whose tensors outlive its files. No table is read."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self.files: dict[str, list[File]] = {}
        self._tensors: dict[str, dict[str, Tensor]] = {}
        with reading(folder):
            manifest = read_manifest(folder)
            if manifest["kind"] != kind:
                raise CheckpointError(f"{folder} is of a {manifest['kind']} job, not a {kind} one")
            for listed in manifest["files"]:
                self._open(listed)
        self.written: int = manifest["written"]
        self.contents: dict[str, Any] = manifest["contents"]
        self.tables: dict[str, Path] = {k: folder / name for k, name in manifest["tables"].items()}

    def tensors(self, part: str) -> dict[str, Tensor]:
        """Returns memory-mapped tensors. A write to one does not reach its file."""
        return self._tensors.get(part, {})

    def _open(self, listed: dict[str, Any]) -> None:
        path, part = self.folder / listed["name"], listed["part"]
        self.files.setdefault(part, []).append(File.verify(path, listed["bytes"], listed["xxh3"]))
        try:
            with reporting_reads(path), safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {path}: {error}") from None
        self._tensors.setdefault(part, {}).update(tensors)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads a manifest, and upgrades it to the current version."""
    manifest = _FORMAT.read(folder / MANIFEST)
    if manifest["version"] == 1:
        table = manifest["contents"].pop("table", None)
        manifest |= {"written": 0, "tables": {} if table is None else {"table": table}}
    for name in _entries_of(manifest):
        if not re.fullmatch(_ENTRY, name):
            raise CheckpointError(f"{folder / MANIFEST} is damaged: it names the file {name!r}")
    return manifest


def _entries_of(manifest: dict[str, Any]) -> set[str]:
    return {file["name"] for file in manifest["files"]} | {*manifest["tables"].values()}
