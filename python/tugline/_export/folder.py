"""Writes the folder of an exported model. docs/export.md has its layout."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from tugline._capture.blocks import Message
from tugline._errors import CheckpointError
from tugline._files import locked, sync
from tugline._native import core
from tugline._weights.save import shards_of, write_shard

# What an export writes, whether or not it lived to list it.
_OURS = re.compile(r"export-[0-9a-f]{16}-(model-\d{5}-of-\d{5}\.safetensors|draft)")


def write_folder(
    folder: Path, model: Message, state: dict[str, Tensor], value_of: Callable[[Tensor], Tensor]
) -> None:
    """At every moment the folder holds its old model or the new one. Its other files stay."""
    prefix = f"export-{secrets.token_hex(8)}-"
    sizes = {name: tensor.numel() * tensor.itemsize for name, tensor in state.items()}
    shards = {prefix + name: keys for name, keys in shards_of(sizes).items()}
    contents = core.to_export_file(model | {"weight_files": list(shards)})
    draft = folder / f"{prefix}draft"
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            try:
                for name, keys in shards.items():
                    # Copies, because the library refuses tensors that share memory.
                    tensors = {key: value_of(state[key]).detach().clone() for key in keys}
                    write_shard(folder / name, tensors)
                    del tensors
                draft.write_bytes(contents)
                sync(draft)
                sync(folder)
            except BaseException:
                _remove(folder, lambda name: name.startswith(prefix))
                if is_new:
                    with suppress(OSError):
                        folder.rmdir()
                raise
            draft.replace(folder / core.EXPORT_FILE_NAME)
            sync(folder)
            _remove(folder, lambda name: name not in shards)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot export to {folder}: {error}") from None


def _remove(folder: Path, is_doomed: Callable[[str], bool]) -> None:
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if _OURS.fullmatch(path.name) and is_doomed(path.name):
                path.unlink()
