"""The folder that holds a trained click-through model. docs/click-through.md has its layout."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from tugline._base.errors import CheckpointError, ConfigError
from tugline._base.native import core
from tugline._capture.blocks import Message, inner_ops
from tugline._capture.callback import OP_TYPE
from tugline._jobs.files.ctr_tables import ModelTable
from tugline._sparse import saved_table
from tugline._sparse.table import SparseTable
from tugline._storage.files import File, check_checksum, obstacle_to_writing
from tugline._storage.folder import Layout, folder_transaction
from tugline._storage.manifest import Format
from tugline._storage.tensors import safetensors_chunks

_FORMAT = Format("tugline-ctr", 4, checked_since=2)
_MANIFEST = "manifest.json"
_PROGRAM = "predict.json"
_DENSE = "dense.safetensors"
_TABLE = "table"
# Each save gets a new subfolder, which takes effect when a manifest that names it replaces the old.
_FILES = re.compile(r"tugline-save-(\d+)")
_LAYOUT = Layout(
    "the model",
    _MANIFEST,
    rf"{_FILES.pattern}(/({_PROGRAM}|{_DENSE}|{_MANIFEST}|{_TABLE}{saved_table.CONTENTS}))?",
    lambda folder: [_FORMAT.read(folder / _MANIFEST).get("files", "")],
)


class DamagedModelError(CheckpointError, ConfigError):
    """A damaged model folder. Callers may catch it as either base class."""


class SlotInTraining(BaseModel):
    # The fraction of unknown keys to expect in rows like the training rows.
    unknown: float
    # One of its values, to show beside those that are unknown.
    value: str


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
    # These two exist since version 4.
    slots_in_training: dict[str, SlotInTraining] = {}
    # The training files' fingerprints, including those from before a warm start.
    trained_on: list[str] = []


@dataclass
class SavedModel:
    manifest: Manifest
    program: Message
    # Weights, buffers and the optimiser's state.
    tensors: dict[str, Tensor]
    table: Path

    def open_table(
        self, server: core.ParameterServerJob, shard_ranks: list[int], **overrides: Any
    ) -> SparseTable:
        try:
            return SparseTable._load_on_server(server, shard_ranks, self.table, **overrides)
        except CheckpointError as error:
            raise DamagedModelError(f"the model's table is damaged: {error}") from None

    def state_of_program(self) -> dict[str, Tensor]:
        """Returns the tensors that prediction reads, with their captured strides."""
        state = {}
        for variable in self.program["variables"]:
            if variable.get("kind") == "STATE" and variable["name"] in self.tensors:
                tensor = self.tensors[variable["name"]]
                strides = variable.get("strides") or tensor.stride()
                state[variable["name"]] = tensor.new_empty_strided(tensor.shape, strides)
                state[variable["name"]].copy_(tensor)
        return state


def read_model(folder: Path) -> SavedModel:
    if not holds_model(folder):
        if _save_numbers(folder):
            raise DamagedModelError(
                f"{folder} has no {_MANIFEST} of tugline's: it is missing, cut short or altered"
            )
        reason = f"has no {_MANIFEST} of tugline's" if folder.is_dir() else "is not a folder"
        raise ConfigError(f'{folder} {reason}; name the output of a job with kind = "ctr"')
    try:
        head = _FORMAT.read(folder / _MANIFEST)
        if not _FILES.fullmatch(head["files"]):
            raise ValueError(f"{_MANIFEST} names the folder {head['files']!r}")
        files = folder / head["files"]
        program = json.loads(_checked(files / _PROGRAM, head), object_hook=_decoded)
        check_portable(program)
        tensors = safetensors.torch.load(_checked(files / _DENSE, head))
        return SavedModel(Manifest.model_validate(head), program, tensors, files / _TABLE)
    except CheckpointError as error:
        raise DamagedModelError(str(error)) from None
    except ValidationError as error:
        reason = f"{_MANIFEST} has a bad {'.'.join(map(str, error.errors()[0]['loc']))!r}"
    except KeyError as error:
        reason = f"{_MANIFEST} lacks the key {error}"
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        reason = str(error)
    raise DamagedModelError(f"the model in {folder} is damaged: {reason}")


def _checked(path: Path, head: dict[str, Any]) -> bytes:
    file, data = File.read(path)
    if head["version"] >= 3:
        check_checksum(path, file.checksum, head["checksums"][path.name])
    else:
        check_checksum(path, hashlib.sha256(data).hexdigest(), head["sha256"][path.name])
    return data


def check_portable(program: Message) -> None:
    """Refuses a program that needs Python code or an operator library."""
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
        is_other = os.path.lexists(folder) and not holds_model(folder)
        if is_other and not all(_LAYOUT.owns(path.name) for path in folder.iterdir()):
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
    text = json.dumps(_bare(program), default=_encoded, separators=(",", ":"))
    with folder_transaction(folder, _LAYOUT) as transaction:
        name = f"tugline-save-{max(_save_numbers(folder), default=0) + 1}"
        save_table(transaction.make_folder(name) / _TABLE)
        files = [
            transaction.write(f"{name}/{_PROGRAM}", [text.encode()]),
            transaction.write(f"{name}/{_DENSE}", safetensors_chunks(tensors)),
        ]
        head = {"files": name, "checksums": {file.path.name: file.checksum for file in files}}
        transaction.commit(_FORMAT.encode(head | manifest.model_dump()))


def holds_model(folder: Path) -> bool:
    try:
        return _FORMAT.describes(folder / _MANIFEST)
    except OSError as error:
        raise ConfigError(f"cannot read {folder / _MANIFEST}: {error.strerror}") from None


def _save_numbers(folder: Path) -> list[int]:
    return [
        int(m[1]) for path in folder.glob("tugline-save-*") if (m := _FILES.fullmatch(path.name))
    ]


def _bare(program: Message) -> Message:
    """Returns the program with only the logits as its result, and without source paths."""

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
