"""Finds where each tensor lies in a safetensors file, or in a folder of them."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tugline._base.errors import ConfigError
from tugline._storage.files import stamp_of
from tugline._storage.tensors import DTYPES

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"

_LENGTH_BYTES = 8
# The format's own limit for a header, and ours for an index.
_MAX_JSON_BYTES = 100_000_000


@dataclass(frozen=True)
class Stored:
    key: str
    path: Path
    # The file's `stamp_of` when its header was read.
    stamp: tuple[int, ...]
    offset: int
    format: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"

    @property
    def dtype(self) -> torch.dtype:
        if self.format not in DTYPES:
            raise ConfigError(f"{self} is quantised, as {self.format}; use weights that are not")
        return DTYPES[self.format]

    def check_unchanged(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise ConfigError(
                f"{self.path} has changed since the pipeline was opened, and {self.key} has yet to "
                "be read from it; leave the weights in place until the pipeline is closed"
            )

    def mapped(self) -> Tensor:
        """Returns the tensor memory-mapped. A write to it does not reach the file."""
        self.check_unchanged()
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key)
        return tensor


def stored_tensors(path: Path) -> dict[str, Stored]:
    """By key. Only the headers are read. Raises ConfigError for what is missing or damaged."""
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a name that is too long.
        return _header(path)
    # In the order in which `from_pretrained` looks.
    if os.path.lexists(path / SINGLE_FILE):
        return _header(path / SINGLE_FILE)
    indexes = sorted(path.glob(INDEX_FILE)) or sorted(path.glob("*.safetensors.index.json"))
    if len(indexes) == 1:
        return _indexed(indexes[0])
    files = sorted(path.glob("*.safetensors"))
    if not files:
        raise ConfigError(
            f"weights names {path}, which holds no .safetensors file; convert other formats with "
            "safetensors.torch.save_file"
        )
    found: dict[str, Stored] = {}
    for file in files:
        for key, stored in _header(file).items():
            if found.setdefault(key, stored) is not stored:
                raise ConfigError(
                    f"{key} is in both {found[key].path} and {file}; name one file as weights"
                )
    return found


def weight_map_in(index: Path) -> dict[str, str]:
    """The file of each key."""
    try:
        with index.open("rb") as opened:
            text = opened.read(_MAX_JSON_BYTES + 1)
        _check_size(str(index), len(text))
        return {key: os.fspath(name) for key, name in json.loads(text)["weight_map"].items()}
    except OSError as error:
        raise ConfigError(f"cannot read {index}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ConfigError(
            f'{index} is damaged: it must be JSON with a "weight_map" from keys to file names'
        ) from None


def _indexed(index: Path) -> dict[str, Stored]:
    files = {key: index.parent / name for key, name in weight_map_in(index).items()}
    headers = {file: _header(file) for file in dict.fromkeys(files.values())}
    for key, file in files.items():
        if key not in headers[file]:
            raise ConfigError(f"{index} puts {key} in {file.name}, which does not hold it")
    return {key: headers[file][key] for key, file in files.items()}


def _header(path: Path) -> dict[str, Stored]:
    stamp = _stamp(path)
    if not path.is_file():
        raise ConfigError(f"cannot read the weights {path}: it is not a regular file")
    try:
        # The library checks the header against the file, but does not tell the offsets.
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length <= path.stat().st_size:
                _check_size(f"the header of {path}", length)
            with safe_open(path, "numpy"):
                header = json.loads(file.read(length))
    except OSError as error:
        raise ConfigError(f"cannot read the weights {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise ConfigError(
            f"{path} is damaged, cut short or not a safetensors file: {error}"
        ) from None
    header.pop("__metadata__", None)
    start = _LENGTH_BYTES + length
    return {
        key: Stored(key, path, stamp, start + at["data_offsets"][0], at["dtype"], (*at["shape"],))
        for key, at in header.items()
    }


def _check_size(subject: str, size: int) -> None:
    if size > _MAX_JSON_BYTES:
        raise ConfigError(f"{subject} is over the limit of {_MAX_JSON_BYTES // 10**6} MB")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError as error:
        raise ConfigError(f"cannot read the weights {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"cannot read the weights {str(path)!r}: {error}") from None
    return stamp_of(status)
