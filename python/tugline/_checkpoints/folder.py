"""A checkpoint's folder: safetensors files, and a manifest that lists them with their checksums.

No file is ever changed. New ones get new names, and the manifest is replaced last, so the folder
holds a whole checkpoint at every moment. docs/checkpoints.md has the format.
"""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tugline._errors import CheckpointError
from tugline._files import (
    checksum_of_json,
    link_or_copy,
    locked,
    made_for_now,
    obstacle_to_writing,
    sync,
)
from tugline._weights.files import DTYPES, stamp_of

MANIFEST = "tugline-manifest.json"
MAX_MANIFEST_BYTES = 64 << 20

_FORMAT, _VERSION = "tugline checkpoint", 1
# A file's tensors are held until it is written.
_FILE_BYTES = 128 << 20
_CHUNK_BYTES = 4 << 20
_OWN_FILE = re.compile(r"[a-z]+-tugline-[0-9a-f]{12}-\d{5,}\.(safetensors|draft)")
_STEP_FOLDER = re.compile(r"step-(\d{9,})")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class File:
    path: Path
    part: str
    size: int
    checksum: str
    # From when its checksum was known to be right.
    stamp: tuple[int, ...]

    def is_intact(self) -> bool:
        with suppress(OSError):
            return stamp_of(self.path.stat()) == self.stamp
        return False


class Draft:
    """The files of a checkpoint that is being written. A part is a set of tensors by key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._id = secrets.token_hex(6)
        self._waiting: dict[str, dict[str, Tensor]] = {}
        self._waiting_bytes = 0
        self._keys: set[tuple[str, str]] = set()
        self.files: list[File] = []

    def add(self, part: str, key: str, tensor: Tensor) -> str:
        """Returns the key, made unique. The tensor must not change before `commit`."""
        if tensor.dtype not in _DTYPE_NAMES:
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

    def reuse(self, file: File) -> None:
        """Takes in an earlier checkpoint's file: by a link, where the file system has those."""
        path = self._folder / file.path.name
        if not (path.exists() and path.samefile(file.path)):
            path = self._next_path(file.part, "safetensors")
            link_or_copy(file.path, path)
        self.files.append(File(path, file.part, file.size, file.checksum, stamp_of(path.stat())))

    def flush(self) -> None:
        for part, tensors in self._waiting.items():
            path = self._next_path(part, "safetensors")
            size, checksum = _write_safetensors(path, tensors)
            self.files.append(File(path, part, size, checksum, stamp_of(path.stat())))
        self._waiting, self._waiting_bytes = {}, 0

    def commit(self, kind: str, contents: dict[str, Any]) -> None:
        """`contents` is any JSON."""
        self.flush()
        files = [
            {"name": file.path.name, "part": file.part, "bytes": file.size, "xxh3": file.checksum}
            for file in self.files
        ]
        manifest = {"format": _FORMAT, "version": _VERSION, "kind": kind, "files": files}
        manifest["contents"] = contents
        text = json.dumps(manifest | {"xxh3": checksum_of_json(manifest)}, allow_nan=False) + "\n"
        if len(text) > MAX_MANIFEST_BYTES:
            raise CheckpointError(
                f"its plain values take more than {MAX_MANIFEST_BYTES >> 20} MiB; use tensors"
            )
        path = self._next_path("manifest", "draft")
        path.write_text(text, "ascii")
        sync(path)
        sync(self._folder)
        path.replace(self._folder / MANIFEST)
        sync(self._folder)

    def _next_path(self, part: str, suffix: str) -> Path:
        return self._folder / f"{part}-tugline-{self._id}-{len(self.files):05}.{suffix}"


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """Unless the block commits the draft, the folder is left as it was."""
    try:
        with made_for_now(folder), locked(folder):
            draft, before = Draft(folder), _manifest_stamp(folder)
            try:
                _remove_unlisted(folder)
                yield draft
            finally:
                _remove_unlisted(folder, draft._id if _manifest_stamp(folder) == before else None)
    except OSError as error:
        raise CheckpointError(f"cannot save in {folder}: {error.strerror or error}") from None


class Checkpoint:
    """All of its files are checked as it opens. Its tensors outlive those files."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self._tensors: dict[str, dict[str, Tensor]] = {}
        with ExitStack() as stack:
            with suppress(OSError):  # Reading the manifest then says why.
                stack.enter_context(locked(folder))
            manifest = _read_manifest(folder)
            if manifest["kind"] != kind:
                raise CheckpointError(f"{folder} is of a {manifest['kind']} job, not a {kind} one")
            self.files = [self._open(listed) for listed in manifest["files"]]
        self.contents: dict[str, Any] = manifest["contents"]

    def tensors(self, part: str) -> dict[str, Tensor]:
        """On the files' own pages. A write to one does not reach its file."""
        return self._tensors.get(part, {})

    def _open(self, listed: dict[str, Any]) -> File:
        path = self.folder / listed["name"]
        try:
            status = path.stat()
            if status.st_size != listed["bytes"]:
                raise CheckpointError(
                    f"{path} has {status.st_size} bytes, and was saved with {listed['bytes']}"
                )
            if checksum_of_file(path) != listed["xxh3"]:
                raise CheckpointError(f"{path} has been altered: its checksum is not the saved one")
            with safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CheckpointError(f"cannot read {path}: {cause}") from None
        self._tensors.setdefault(listed["part"], {}).update(tensors)
        return File(path, listed["part"], listed["bytes"], listed["xxh3"], stamp_of(status))


def checksum_of_file(path: Path) -> str:
    checksum = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum.update(chunk)
    return checksum.hexdigest()


def check_writable(folder: Path) -> None:
    """Before the job spends any time."""
    if (obstacle := obstacle_to_writing(folder)) is not None:
        raise CheckpointError(
            f"cannot save in {folder}: {obstacle} is not a folder that can be written"
        )


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:09}"


def newest_in(root: Path) -> Path | None:
    """Of the checkpoints in its step folders, or else `root`, if that is one."""
    folders = [*reversed(_step_folders(root).values()), root]
    return next((folder for folder in folders if os.path.lexists(folder / MANIFEST)), None)


def keep_last(root: Path, count: int, step: int) -> None:
    """Removes all but so many checkpoints up to `step`. Later ones are of an abandoned run."""
    folders = _step_folders(root)
    kept = [n for n, folder in folders.items() if n <= step and (folder / MANIFEST).exists()]
    for number in folders.keys() - set(kept[-count:]):
        with suppress(OSError), locked(folders[number]):
            (folders[number] / MANIFEST).unlink(missing_ok=True)
            _remove_unlisted(folders[number])
            folders[number].rmdir()


def _step_folders(root: Path) -> dict[int, Path]:
    try:
        matches = [(_STEP_FOLDER.fullmatch(path.name), path) for path in root.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise CheckpointError(f"cannot read {root}: {error.strerror}") from None
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _manifest_stamp(folder: Path) -> tuple[int, ...] | None:
    return stamp_of((folder / MANIFEST).stat()) if (folder / MANIFEST).exists() else None


def _remove_unlisted(folder: Path, only_of: str | None = None) -> None:
    """What a killed save has left goes too. What a damaged manifest may list stays."""
    listed: set[str] = set()
    if os.path.lexists(folder / MANIFEST):
        try:
            listed = {file["name"] for file in _read_manifest(folder)["files"]}
        except CheckpointError:
            if only_of is None:
                return
    for path in folder.iterdir():
        if (
            _OWN_FILE.fullmatch(path.name)
            and path.name not in listed
            and (only_of or "") in path.name
        ):
            path.unlink(missing_ok=True)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_MANIFEST_BYTES:
                raise CheckpointError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
            manifest = json.loads(file.read(MAX_MANIFEST_BYTES))
        if manifest["format"] == _FORMAT and manifest["version"] > _VERSION:
            raise CheckpointError(
                f"{path} has format version {manifest['version']}, and this tugline reads up to "
                f"{_VERSION}; upgrade it"
            )
        checksum = manifest.pop("xxh3")
        names: Iterable[str] = (file["name"] for file in manifest["files"])
        if checksum == checksum_of_json(manifest) and all(map(_OWN_FILE.fullmatch, names)):
            return dict(manifest)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise CheckpointError(f"{path} is cut short or has been altered")


def _write_safetensors(path: Path, tensors: dict[str, Tensor]) -> tuple[int, str]:
    """Not by the library, which would copy them all, and keep the GIL from the training loop."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in ordered:
        begin, end = end, end + tensor.nbytes
        header[key] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [begin, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    checksum = xxhash.xxh3_64(head)
    with path.open("xb") as file:
        file.write(head)
        for _, tensor in ordered:
            data = _row_major_bytes(tensor)
            for start in range(0, len(data), _CHUNK_BYTES):
                checksum.update(data[start : start + _CHUNK_BYTES])
                file.write(data[start : start + _CHUNK_BYTES])
        file.flush()
        os.fsync(file.fileno())
    return len(head) + end, checksum.hexdigest()


def _row_major_bytes(tensor: Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
