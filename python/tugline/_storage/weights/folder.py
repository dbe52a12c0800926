"""Writes a folder in one of Hugging Face's layouts: shards, one at a time, or adapters."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torch import Tensor

from tugline._storage.folder import Layout, folder_transaction
from tugline._storage.tensors import safetensors_chunks
from tugline._storage.weights.files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    weight_map_in,
)

# A shard is held in memory, so shards are small unless that would make too many.
_SHARD_BYTES = 64 << 20
_MANY_SHARDS = 256
_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")

_LAYOUT = Layout(
    "the weights",
    INDEX_FILE,
    r"\.tugline-weights-\w+(/.+)?",
    lambda folder: {name.split("/")[0] for name in weight_map_in(folder / INDEX_FILE).values()},
)


def write_folder(
    folder: Path,
    sizes: dict[str, int],
    value_at: Callable[[str], Tensor],
    others: Mapping[str, bytes],
) -> None:
    """At every moment the folder holds its old weights or the new ones. Its other files stay.

    `sizes` has the bytes of each key, and `others` the files that go beside the weights.
    """
    shards = shards_of(sizes)

    def index(prefix: str) -> bytes:
        weight_map = {key: prefix + name for name, keys in shards.items() for key in keys}
        contents = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        return (json.dumps(contents, indent=2) + "\n").encode()

    with folder_transaction(folder, _LAYOUT) as transaction:
        prefix = f"{transaction.make_folder(f'.tugline-weights-{transaction.id}').name}/"
        files = {name: transaction.write(prefix + name, [data]) for name, data in others.items()}
        for name, keys in shards.items():
            files[name] = transaction.write(
                prefix + name, safetensors_chunks({key: value_at(key) for key in keys})
            )
        # Commit the new shards inside the staging folder first: the old ones have their names.
        transaction.commit(index(prefix))
        # `from_pretrained` would put an earlier adapter on top of the new weights.
        _remove_adapter(folder)
        _remove_shards(folder)
        for name, file in files.items():
            transaction.publish(name, file)
        transaction.commit(index(""))


def write_adapters(
    folder: Path, adapters: Iterable[tuple[Path, bytes, Mapping[str, Tensor]]]
) -> None:
    """Each has its place in the folder, its config and its tensors. They replace a model's shards.

    peft's layout has no manifest, so the files take their names one by one, once all are written.
    """
    with folder_transaction(folder, _LAYOUT) as transaction:
        prefix = transaction.make_folder(f".tugline-weights-{transaction.id}").name
        written = {
            place: (
                transaction.write(f"{prefix}/{number}-{ADAPTER_CONFIG_FILE}", [config]),
                transaction.write(f"{prefix}/{number}-{ADAPTER_FILE}", safetensors_chunks(tensors)),
            )
            for number, (place, config, tensors) in enumerate(adapters)
        }
        for place, (config, weights) in written.items():
            (folder / place).mkdir(exist_ok=True)
            old_config = folder / place / ADAPTER_CONFIG_FILE
            # With another rank or scale, the old config would open the new weights wrongly.
            if old_config.exists() and old_config.read_bytes() != config.path.read_bytes():
                old_config.unlink()
            transaction.publish(str(place / ADAPTER_FILE), weights)
            transaction.publish(str(place / ADAPTER_CONFIG_FILE), config)
        if Path() not in written:
            _remove_adapter(folder)
        if any((folder / name).exists() for name in (INDEX_FILE, SINGLE_FILE)):
            # With a config.json, `from_pretrained` would look here for the adapter's base model.
            for name in (CONFIG_FILE, GENERATION_CONFIG_FILE, INDEX_FILE):
                (folder / name).unlink(missing_ok=True)
        _remove_shards(folder)


def _remove_shards(folder: Path) -> None:
    for old in list(folder.iterdir()):
        if old.name == SINGLE_FILE or _SHARD_NAME.fullmatch(old.name):
            old.unlink()


def _remove_adapter(folder: Path) -> None:
    for name in (ADAPTER_CONFIG_FILE, ADAPTER_FILE):
        (folder / name).unlink(missing_ok=True)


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
