"""The folder that holds a trained click-through model. docs/click-through.md has its layout."""

import base64
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from tugline._blocks import Message, inner_ops
from tugline._callback import OP_TYPE
from tugline._ctr_tables import ModelTable
from tugline._errors import CheckpointError, ConfigError
from tugline._files import locked, sync
from tugline._native import core
from tugline._sparse_table import SparseTable

_FORMAT = "tugline-ctr"
_VERSION = 1
_MANIFEST = "manifest.json"
_PROGRAM = "predict.json"
_DENSE = "dense.safetensors"
_TABLE = "table"
# Each save has a new one, and takes effect when the manifest that names it replaces the old.
_FILES = re.compile(r"tugline-save-(\d+)")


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
            raise ConfigError(f"the model's table is damaged: {error}") from None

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
    if head is None:
        reason = f"has no {_MANIFEST} of tugline's" if folder.is_dir() else "is not a folder"
        raise ConfigError(f'{folder} {reason}; name the output of a job with kind = "ctr"')
    if head.get("version") != _VERSION:
        raise ConfigError(
            f"{folder} has version {head.get('version')} of the format, and this tugline reads "
            f"version {_VERSION}; upgrade it"
        )
    try:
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
        reason = f"it lacks the key {error}"
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        reason = str(error)
    raise ConfigError(f"the model in {folder} is damaged: {reason}")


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
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise ConfigError(f"output leads to {nearest}, which is not a folder to write in")
        is_other = nearest == folder and _head(folder) is None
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
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            old = {int(m[1]): p for p in folder.iterdir() if (m := _FILES.fullmatch(p.name))}
            files = folder / f"tugline-save-{max(old, default=0) + 1}"
            head = {"format": _FORMAT, "version": _VERSION, "files": files.name, "sha256": sums}
            text = json.dumps(head | manifest.model_dump(), indent=2) + "\n"
            _write_files(files, contents | {_MANIFEST: text.encode()}, save_table)
            sync(folder)
            (files / _MANIFEST).replace(folder / _MANIFEST)
            sync(folder)
            for path in old.values():
                shutil.rmtree(path, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"cannot save the model in {folder}: {error}") from None


def _write_files(
    files: Path, contents: dict[str, bytes], save_table: Callable[[Path], object]
) -> None:
    files.mkdir()
    try:
        save_table(files / _TABLE)
        for name, data in contents.items():
            (files / name).write_bytes(data)
            sync(files / name)
        sync(files)
    except BaseException:
        shutil.rmtree(files, ignore_errors=True)
        raise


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
