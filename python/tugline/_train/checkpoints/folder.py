"""A checkpoint's folder: safetensors files, tables, and a manifest. See docs/checkpoints.md."""

import json
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import CheckpointError
from tugline._sparse import saved_table
from tugline._sparse.table import SparseTable
from tugline._storage.files import File
from tugline._storage.folder import FolderTransaction, Layout, folder_transaction
from tugline._storage.locks import reading
from tugline._storage.manifest import Format
from tugline._storage.shards import MappedFile, Placement, SavedTensor, Shard
from tugline._storage.tensors import DTYPE_NAMES, Sized, safetensors_chunks

MANIFEST = "tugline-manifest.json"
# The part that holds the shards of other parts' tensors.
SHARDS = "shards"
FILE_BYTES = 128 << 20

_FORMAT = Format("tugline checkpoint", 3)
# A checkpoint without shards is written in this version, which more releases can read.
_VERSION_WITHOUT_SHARDS = 2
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
        self._named = 0
        self.files: dict[str, list[File]] = {}

    def add(self, part: str, key: str, tensor: Tensor) -> str:
        """Returns the key, made unique. The tensor must not change before `commit`."""
        return self.put(part, self.claim(part, key, tensor), tensor)

    def claim(self, part: str, key: str, tensor: Sized) -> str:
        """Returns the key, made unique, for a tensor that another call or process writes."""
        if tensor.dtype not in DTYPE_NAMES:
            raise CheckpointError(f"{key} is {tensor.dtype}, which a checkpoint cannot hold")
        key = key.encode(errors="backslashreplace").decode()
        while (part, key) in self._keys:
            key += "'"
        self._keys.add((part, key))
        return key

    def put(self, part: str, key: str, tensor: Tensor) -> str:
        """A file's tensors stay in memory until the file is written."""
        self._waiting.setdefault(part, {})[key] = tensor
        self._waiting_bytes += tensor.nbytes
        if self._waiting_bytes >= FILE_BYTES:
            self.flush()
        return key

    def make_marker(self) -> Path:
        """Makes an empty file by which another host knows the folder. It ends with the save."""
        name = self._next_name("marker").removesuffix("safetensors") + "transaction"
        (path := self._transaction.reserve(name)).touch(exist_ok=False)
        return path

    def reserve(self, part: str) -> Path:
        return self._transaction.reserve(self._next_name(part))

    def adopt(self, part: str, path: Path, size: int, checksum: str) -> None:
        file = self._transaction.adopt(path, size, checksum)
        self.files.setdefault(part, []).append(file)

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
        if SHARDS not in self.files:
            manifest["version"] = _VERSION_WITHOUT_SHARDS
        self._transaction.commit(_FORMAT.encode(manifest | {"contents": contents}, indent=None))
        return written

    def _next_name(self, part: str) -> str:
        number, self._named = self._named, self._named + 1
        return f"{part}-tugline-{self._transaction.id[:12]}-{number:05}.safetensors"


def shard_key(part: str, key: str, shape: torch.Size, placement: Placement) -> str:
    """A shard's key says all about it, so the manifest does not grow with the ranks' tensors."""
    return json.dumps({"part": part, "key": key, "shape": shape} | placement, separators=(",", ":"))


@contextmanager
def checkpoint_transaction(folder: Path) -> Iterator[CheckpointTransaction]:
    """Unless the block commits the transaction, the folder is left as it was."""
    with folder_transaction(folder, LAYOUT) as transaction:
        yield CheckpointTransaction(transaction)


def amend(folder: Path, contents: dict[str, Any]) -> None:
    """Replaces those entries of a checkpoint's contents."""
    with folder_transaction(folder, LAYOUT) as transaction:
        manifest = read_manifest(folder)
        manifest["version"] = max(manifest["version"], _VERSION_WITHOUT_SHARDS)
        manifest["contents"] |= contents
        transaction.commit(_FORMAT.encode(manifest, indent=None))


class Checkpoint:
    """A checkpoint whose tensors outlive its files. No table is read."""

    def __init__(self, folder: Path, kind: str, large: Collection[str] = ()) -> None:
        """Verifies all parts but the `large` ones, for which `verify` must follow."""
        self.folder = folder
        self.files: dict[str, list[File]] = {}
        self._saved: dict[str, dict[str, SavedTensor]] = {}
        self._unverified: list[tuple[str, MappedFile]] = []
        with reading(folder):
            manifest = read_manifest(folder)
            if manifest["kind"] != kind:
                raise CheckpointError(f"{folder} is of a {manifest['kind']} job, not a {kind} one")
            for listed in manifest["files"]:
                mapped = MappedFile(folder / listed["name"], listed["bytes"], listed["xxh3"])
                self.files.setdefault(listed["part"], []).append(mapped.file)
                if listed["part"] in large:
                    self._unverified.append((listed["part"], mapped))
                else:
                    mapped.verify()
                    self._add(listed["part"], mapped)
        self.written: int = manifest["written"]
        self.contents: dict[str, Any] = manifest["contents"]
        self.tables: dict[str, Path] = {k: folder / name for k, name in manifest["tables"].items()}

    def verify(self, verified_elsewhere: Callable[[list[File]], Collection[File]]) -> None:
        """Raises a CheckpointError unless all files are as they were saved."""
        done = verified_elsewhere([mapped.file for _, mapped in self._unverified])
        for _, mapped in self._unverified:
            if mapped.file not in done:
                mapped.verify()
        unverified, self._unverified = self._unverified, []
        for part, mapped in unverified:
            self._add(part, mapped)

    def saved(self, part: str) -> dict[str, SavedTensor]:
        return self._saved.get(part, {})

    def tensors(self, part: str) -> dict[str, Tensor]:
        return {key: each.read() for key, each in self.saved(part).items()}

    def _add(self, part: str, mapped: MappedFile) -> None:
        if part != SHARDS:
            self._saved.setdefault(part, {}).update(mapped.tensors())
            return
        for described, tensor in mapped.tensors().items():
            placement = json.loads(described)
            saved, key = self._saved.setdefault(placement.pop("part"), {}), placement.pop("key")
            shape = torch.Size(placement.pop("shape"))
            others: tuple[Shard, ...] = saved[key].shards if key in saved else ()
            shard = replace(tensor.shards[0], placement=placement)
            saved[key] = SavedTensor(tensor.dtype, shape, (*others, shard))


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
