"""Writes a model's weights in Hugging Face's sharded layout, a shard at a time."""

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from tugline._errors import CheckpointError, ConfigError
from tugline._files import link_or_copy, sync
from tugline._weights.files import INDEX_FILE, SINGLE_FILE

# A shard is held in memory, so shards are small unless that would make too many.
_SHARD_BYTES = 64 << 20
_MANY_SHARDS = 256
_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_DRAFT_PREFIX = ".tugline-weights-"


def save_weights(
    model: nn.Module,
    value_of: Callable[[Tensor], Tensor],
    folder: Path,
    dtype: torch.dtype | None,
    trainable_only: bool,
) -> None:
    """At every moment the folder holds its old weights or the new ones. Its other files stay."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}")
    tensors = _tensors_to_save(model, trainable_only)
    dtypes = {
        key: dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        for key, tensor in tensors.items()
    }
    sizes = {key: tensor.numel() * dtypes[key].itemsize for key, tensor in tensors.items()}
    shards = shards_of(sizes)

    def own_copy(key: str) -> Tensor:
        value = value_of(tensors[key]).detach()
        return value.to(dtypes[key], copy=True, memory_format=torch.contiguous_format)

    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=folder))
        try:
            for name, keys in shards.items():
                write_shard(draft / name, {key: own_copy(key) for key in keys})
            if not trainable_only:
                _write_configuration(model, dtype, draft)
            index = _write_index(draft, f"{draft.name}/", shards, sizes)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
            raise
        # The new shards take over from inside the draft, because the old ones have their names.
        index.replace(folder / INDEX_FILE)
        sync(folder)
        _move_in(draft, shards, sizes)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot save the weights in {folder}: {error}") from None


def _tensors_to_save(model: nn.Module, trainable_only: bool) -> dict[str, Tensor]:
    """A tied weight has the first of its keys."""
    first: dict[int, tuple[str, Tensor]] = {}
    for key, entry in model.state_dict(keep_vars=True).items():
        if isinstance(entry, Tensor):
            if entry.requires_grad or not trainable_only:
                first.setdefault(id(entry), (key, entry))
        elif not trainable_only:
            raise ConfigError(
                f"{key} is a {type(entry).__name__}, and a safetensors file holds only tensors; "
                "save state_dict() with torch.save"
            )
    if not first:
        raise ConfigError("the model has no weights to save; none requires grad")
    return dict(first.values())


def shards_of(sizes: dict[str, int]) -> dict[str, list[str]]:
    """The keys in each file."""
    limit = max(_SHARD_BYTES, sum(sizes.values()) // _MANY_SHARDS)
    shards: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if size > room or not shards:
            shards.append([])
            room = limit
        shards[-1].append(key)
        room -= size
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards, 1)}


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    # The library may write through a private file; this one has the mode that the umask gives.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except KeyError as error:
        raise ConfigError(f"a safetensors file cannot hold the dtype {error}") from None
    path.chmod(mode)
    sync(path)


def _write_configuration(model: nn.Module, dtype: torch.dtype | None, draft: Path) -> None:
    """What `from_pretrained` needs beside the weights, if the model can write it."""
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "save_pretrained"):
        config = copy.deepcopy(config)
        floats = (p.dtype for p in model.parameters() if p.is_floating_point())
        config.dtype = dtype or next(floats, None)
        config.save_pretrained(draft)


def _write_index(
    draft: Path, prefix: str, shards: dict[str, list[str]], sizes: dict[str, int]
) -> Path:
    weight_map = {key: prefix + name for name, keys in shards.items() for key in keys}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    path = draft / INDEX_FILE
    path.write_text(json.dumps(index, indent=2) + "\n")
    sync(path)
    sync(draft)
    return path


def _move_in(draft: Path, shards: dict[str, list[str]], sizes: dict[str, int]) -> None:
    folder = draft.parent
    for old in list(folder.iterdir()):
        if old.name == SINGLE_FILE or _SHARD_NAME.fullmatch(old.name):
            old.unlink()
    for new in list(draft.iterdir()):
        if new.name not in shards:
            sync(new)
            new.replace(folder / new.name)
            continue
        link_or_copy(new, folder / new.name)
    _write_index(draft, "", shards, sizes).replace(folder / INDEX_FILE)
    sync(folder)
    # Also the drafts of saves that were killed.
    for stale in list(folder.glob(f"{_DRAFT_PREFIX}*")):
        shutil.rmtree(stale, ignore_errors=True)
