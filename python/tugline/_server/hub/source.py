"""Finds the files of MODEL."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from tugline._base.errors import ConfigError
from tugline._base.native import core

# All that describes a model and its tokenizer. Only an export needs the weights.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*"]
_WEIGHTS = (".safetensors", ".bin", ".index.json")


@dataclass(frozen=True)
class Source:
    folder: Path
    # A model on the hub has these, and its weights may not be in the folder yet.
    repository: str | None = None
    revision: str | None = None

    @property
    def is_export(self) -> bool:
        return (self.folder / core.EXPORT_FILE_NAME).exists()

    def identity(self) -> list[object]:
        """Changes whenever the weights or their configuration may have."""
        if self.repository is not None:
            return [self.repository, self.revision]
        try:
            files = {
                path.name: path.stat()
                for path in sorted(self.folder.iterdir())
                if path.name.endswith(_WEIGHTS) or path.name.endswith("config.json")
                if not path.name.startswith("tokenizer")
            }
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
        return [str(self.folder), *((n, s.st_size, s.st_mtime_ns) for n, s in files.items())]


def find_source(name: str) -> Source:
    if os.path.isdir(name):  # noqa: PTH112, since it never raises.
        return Source(Path(name).resolve())
    if os.path.lexists(name) or not name or name.startswith(("/", ".", "~")):
        raise ConfigError(f"{name!r} is not a folder")
    huggingface_hub.utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=_SMALL_FILES, ignore_patterns=_OTHER_RUNTIMES
            )
        )
    except Exception as error:  # Those of its HTTP client share no base with its own.
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"{name!r} is not a folder, and Hugging Face does not give it: {cause}"
        ) from None
    # The hub's cache names a snapshot after its commit.
    return Source(folder, name, folder.name)


def read_json(path: Path, kind: type = dict) -> Any:
    """Returns an empty `kind` if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return kind()
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(value, kind):
        raise ConfigError(f"{path} must hold a {kind.__name__}, not a {type(value).__name__}")
    return value
