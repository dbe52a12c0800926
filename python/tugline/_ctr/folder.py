"""The folder that holds a trained click-through model. docs/click-through.md has its layout."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from tugline._capture.blocks import Message, inner_ops
from tugline._capture.callback import OP_TYPE
from tugline._errors import CheckpointError, ConfigError
from tugline._files import checksum_of_json, locked, made_for_now, obstacle_to_writing, sync
from tugline._job_files.ctr_tables import ModelTable
from tugline._native import core
from tugline._sparse.saving import remove_table
from tugline._sparse.table import SparseTable

_FORMAT = "tugline-ctr"
_VERSION = 2
_MANIFEST = "manifest.json"
_PROGRAM = "predict.json"
_DENSE = "dense.safetensors"
_TABLE = "table"
# Each save has a new one, and takes effect when the manifest that names it replaces the old.
_FILES = re.compile(r"tugline-save-(\d+)")


class DamagedModelError(CheckpointError, ConfigError):
    """Callers catch it as either."""


class Manifest(BaseModel):
    data: dict[str, Any]
    model: ModelTable
    table_optimizer: Literal["sgd", "adagrad", "adam", "show_click"]
    # The sizes that the program was captured with.
    batch_size: int = Field(ge=1)
    slots: int = Field(ge=0)
    dense_width: int = Field(ge=0)
    steps: int = Field(ge=0)
    epochs: int = Field(ge=0)


@dataclass
class SavedModel:
    manifest: Manifest
    program: Message
    # Weights, buffers and the optimiser's state.
    tensors: dict[str, Tensor]
    table: Path

    def open_table(self, site: core.Site, shard_ranks: list[int], **overrides: Any) -> SparseTable:
        try:
            return SparseTable._load_on_site(site, shard_ranks, self.table, **overrides)
        except CheckpointError as error:
            raise DamagedModelError(f"the model's table is damaged: {error}") from None

    def state_of_program(self) -> dict[str, Tensor]:
        """What predicting reads, with the strides that it was captured with."""
        state = {}
        for variable in self.program["variables"]:
            if variable.get("kind") == "STATE" and variable["name"] in self.tensors:
                tensor = self.tensors[variable["name"]]
                strides = variable.get("strides") or tensor.stride()
                state[variable["name"]] = tensor.new_empty_strided(tensor.shape, strides)
                state[variable["name"]].copy_(tensor)
        return state


def read_model(folder: Path) -> SavedModel:
    head = _head(folder)
    if head is None and _saves_in(folder):
        raise DamagedModelError(
            f"{folder} has no {_MANIFEST} of tugline's: it is missing, cut short or altered"
        )
    if head is None:
        reason = f"has no {_MANIFEST} of tugline's" if folder.is_dir() else "is not a folder"
        raise ConfigError(f'{folder} {reason}; name the output of a job with kind = "ctr"')
    if head.get("version") not in (1, _VERSION):
        raise DamagedModelError(
            f"{folder / _MANIFEST} has version {head.get('version')} of the format, and this "
            f"tugline reads up to version {_VERSION}; upgrade it"
        )
    try:
        has_checksum = head["version"] > 1 or "xxh3" in head
        if has_checksum and head.pop("xxh3", None) != checksum_of_json(head):
            raise ValueError(f"{_MANIFEST} is not as it was saved")
        if not _FILES.fullmatch(head["files"]):
            raise ValueError(f"{_MANIFEST} names the folder {head['files']!r}")
        files = folder / head["files"]
        contents = {name: (files / name).read_bytes() for name in (_PROGRAM, _DENSE)}
        for name, data in contents.items():
            if hashlib.sha256(data).hexdigest() != head["sha256"][name]:
                raise ValueError(f"{name} is not as it was saved")
        program = json.loads(contents[_PROGRAM], object_hook=_decoded)
        check_portable(program)
        tensors = safetensors.torch.load(contents[_DENSE])
        return SavedModel(Manifest.model_validate(head), program, tensors, files / _TABLE)
    except ValidationError as error:
        reason = f"{_MANIFEST} has a bad {'.'.join(map(str, error.errors()[0]['loc']))!r}"
    except KeyError as error:
        reason = f"{_MANIFEST} lacks the key {error}"
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        reason = str(error)
    raise DamagedModelError(f"the model in {folder} is damaged: {reason}")


def check_portable(program: Message) -> None:
    """A saved model brings no code along, and loads none."""
    ops = list(program["ops"])
    for op in ops:
        ops += inner_ops(op)
        if op["type"] == OP_TYPE or not op["type"].startswith(("aten::", "tugline::")):
            what = "a Python callback" if op["type"] == OP_TYPE else f"the operator {op['type']}"
            raise ConfigError(f"a saved model holds only torch's operators, and this uses {what}")
    if program.get("extensions"):
        raise ConfigError("a saved model holds only torch's operators, and this loads a library")


def check_replaceable(folder: Path) -> None:
    try:
        if (nearest := obstacle_to_writing(folder)) is not None:
            raise ConfigError(f"output leads to {nearest}, which is not a folder to write in")
        is_other = os.path.lexists(folder) and _head(folder) is None
        if is_other and not all(_FILES.fullmatch(path.name) for path in folder.iterdir()):
            raise ConfigError(
                f"output leads to {folder}, which holds files and no click-through model; "
                "name a new or empty folder"
            )
    except OSError as error:
        raise ConfigError(f"output leads to {folder}: {error.strerror}") from None


def write_model(
    folder: Path,
    manifest: Manifest,
    program: Message,
    tensors: dict[str, Tensor],
    save_table: Callable[[Path], object],
) -> None:
    """At every moment the folder holds its old model or the new one. Its other files stay."""
    check_replaceable(folder)
    contents = {
        _PROGRAM: json.dumps(_bare(program), default=_encoded, separators=(",", ":")).encode(),
        _DENSE: safetensors.torch.save({n: t.contiguous().clone() for n, t in tensors.items()}),
    }
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    try:
        with made_for_now(folder), locked(folder):
            files = folder / f"tugline-save-{max(_saves_in(folder), default=0) + 1}"
            head = {"format": _FORMAT, "version": _VERSION, "files": files.name, "sha256": sums}
            head |= manifest.model_dump()
            text = json.dumps(head | {"xxh3": checksum_of_json(head)}, indent=2) + "\n"
            # What killed saves have left may be what fills the disk.
            _remove_unused_saves(folder)
            try:
                _write_files(files, contents | {_MANIFEST: text.encode()}, save_table)
                sync(folder)
                (files / _MANIFEST).replace(folder / _MANIFEST)
                sync(folder)
            finally:
                _remove_unused_saves(folder)
    except OSError as error:
        raise CheckpointError(f"cannot save the model in {folder}: {error}") from None


def _write_files(
    files: Path, contents: dict[str, bytes], save_table: Callable[[Path], object]
) -> None:
    files.mkdir()
    save_table(files / _TABLE)
    for name, data in contents.items():
        (files / name).write_bytes(data)
        sync(files / name)
    sync(files)


def _saves_in(folder: Path) -> dict[int, Path]:
    return {int(m[1]): p for p in folder.glob("tugline-save-*") if (m := _FILES.fullmatch(p.name))}


def _remove_unused_saves(folder: Path) -> None:
    used = (_head(folder) or {}).get("files")
    for files in _saves_in(folder).values():
        if files.name != used and not files.is_symlink():
            remove_table(files / _TABLE)
            with suppress(OSError):
                for name in (_PROGRAM, _DENSE, _MANIFEST):
                    (files / name).unlink(missing_ok=True)
                files.rmdir()


def holds_model(folder: Path) -> bool:
    return _head(folder) is not None


def _head(folder: Path) -> dict[str, Any] | None:
    try:
        head = json.loads((folder / _MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        raise ConfigError(f"cannot read {folder / _MANIFEST}: {error.strerror}") from None
    return head if isinstance(head, dict) and head.get("format") == _FORMAT else None


def _bare(program: Message) -> Message:
    """With only the logits as its result, and no paths of the machine that trained it."""

    def bare(op: Message) -> Message:
        blocks = [{"ops": list(map(bare, block["ops"]))} for block in op.get("blocks", ())]
        return {k: v for k, v in op.items() if k != "source"} | (
            {"blocks": blocks} if blocks else {}
        )

    return program | {"ops": list(map(bare, program["ops"])), "fetches": program["fetches"][:1]}


def _encoded(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}


def _decoded(entries: dict[str, Any]) -> Any:
    return base64.b64decode(entries["base64"]) if "base64" in entries else entries
