"""Has each rank read its own part of a checkpoint, if it sees the files that rank 0 does."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import fsencode
from pathlib import Path
from typing import Any

from torch import Tensor

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._base.torch_private import tree_map_only
from tugline._graphs.optimizer import OptimizerAdapter, ParameterState
from tugline._storage.files import File
from tugline._storage.shards import SavedTensor
from tugline._storage.tensors import in_groups
from tugline._train.packed import pack_saved
from tugline._train.python_optimizer import PythonOptimizer

# Rank 0 reads fewer bytes than this sooner than it could have the others do it.
MIN_DEALT_BYTES = 8 << 20

Stamps = Mapping[Path, tuple[int, ...]]


def ranks_that_see(stages: core.Pipeline, files: Stamps) -> list[int]:
    """Returns the ranks that find those very files, unchanged, at their paths."""
    request = {"paths": [*map(fsencode, files)]}
    replies = stages.inspect_files([(rank, request) for rank in range(len(stages.nodes()))])
    wanted = list(files.values())
    return [rank for rank, found in enumerate(replies) if [*map(_stamp, found["files"])] == wanted]


def verified_by_ranks(stages: core.Pipeline, files: list[File]) -> set[File]:
    """Deals the files among the ranks that see them, and returns those that are as they were."""
    if sum(file.size for file in files) < MIN_DEALT_BYTES:
        return set()
    ranks = ranks_that_see(stages, {file.path: file.stamp for file in files})
    shares: dict[int, list[File]] = {rank: [] for rank in reversed(ranks)}
    loads = dict.fromkeys(shares, 0)
    for file in sorted(files, key=lambda each: -each.size) if ranks else ():
        rank = min(loads, key=loads.__getitem__)
        shares[rank].append(file)
        loads[rank] += file.size
    requests = [
        (rank, {"paths": [fsencode(file.path) for file in share], "with_checksums": True})
        for rank, share in shares.items()
    ]
    return {
        file
        for share, reply in zip(shares.values(), stages.inspect_files(requests), strict=True)
        for file, found in zip(share, reply["files"], strict=True)
        if (_stamp(found), f"{found['xxh3']:016x}") == (file.stamp, file.checksum)
    }


def restore(
    stages: core.Pipeline, tensors: Mapping[str, SavedTensor], skips_rank_0: bool = False
) -> None:
    """Gives the stages that state. It goes through this process only if it must.

    It bypasses the journal of stages that have one. With `skips_rank_0`, that rank need not get it.
    """
    stored = {name: x.describe(name) for name, x in tensors.items() if not x.is_expanded()}
    seeing = set(ranks_that_see(stages, files_of(tensors.values())))
    if len(seeing) < len(stages.nodes()):
        readers = {name: stages.readers_of({"tensors": [each]}) for name, each in stored.items()}
        stored = {name: each for name, each in stored.items() if seeing.issuperset(readers[name])}
    rest = dict(tensors)
    # Another process may have replaced the checkpoint since.
    with suppress(ConfigError):
        core.Pipeline.load(stages, {"tensors": list(stored.values())}, skips_rank_0)
        rest = {name: each for name, each in rest.items() if name not in stored}
    for group in in_groups(rest.items()):
        core.Pipeline.store(stages, list(group), [each.read() for each in group.values()])


def files_of(tensors: Iterable[SavedTensor]) -> Stamps:
    return {path: stamp for each in tensors for path, stamp in each.files().items()}


def saved_for_stages(
    member: OptimizerAdapter, name: str, held: ParameterState
) -> dict[str, Tensor | SavedTensor]:
    """As `member.for_stages`, for state with saved tensors in it."""
    if isinstance(member, PythonOptimizer):
        [entry] = member.state_names(name)
        return {entry: pack_saved(held)} if any(vars(held).values()) else {}
    saved: dict[int, SavedTensor] = {}

    def on_meta(tensor: SavedTensor) -> Tensor:
        saved[id(placeholder := tensor.on_meta())] = tensor
        return placeholder

    on_stages = member.for_stages(
        name, ParameterState(tree_map_only(SavedTensor, on_meta, held.state))
    )
    return {entry: saved.get(id(value), value) for entry, value in on_stages.items()}


def _stamp(found: Mapping[str, Any]) -> tuple[int, ...]:
    return found["inode"], found["size"], found["modified_ns"]
