"""Writes a folder in Hugging Face's sharded layout, a shard at a time."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from tugline._storage.folder import Layout, drafting
from tugline._storage.tensors import safetensors_chunks
from tugline._weights.files import INDEX_FILE, SINGLE_FILE, weight_map_in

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

    with drafting(folder, _LAYOUT) as draft:
        prefix = f"{draft.make_folder(f'.tugline-weights-{draft.id}').name}/"
        files = {name: draft.write(prefix + name, [data]) for name, data in others.items()}
        for name, keys in shards.items():
            files[name] = draft.write(
                prefix + name, safetensors_chunks({key: value_at(key) for key in keys})
            )
        # The new shards take over from inside the draft, because the old ones have their names.
        draft.commit(index(prefix))
        for old in list(folder.iterdir()):
            if old.name == SINGLE_FILE or _SHARD_NAME.fullmatch(old.name):
                old.unlink()
        for name, file in files.items():
            draft.publish(name, file)
        draft.commit(index(""))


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
