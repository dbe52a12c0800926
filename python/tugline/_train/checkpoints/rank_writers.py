"""Has each rank write its own part of a checkpoint. Rank 0 writes for those that cannot."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle, zip_longest
from os import fsencode
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tugline._base.native import core
from tugline._base.torch_private import tree_map_only
from tugline._graphs.optimizer import OptimizerAdapter, ParameterState
from tugline._storage.shards import Placement, SavedTensor, dtype_name
from tugline._storage.tensors import count_bytes, in_groups, safetensors_header
from tugline._train import packed, restoring
from tugline._train.checkpoints.folder import FILE_BYTES, SHARDS, CheckpointTransaction, shard_key
from tugline._train.checkpoints.plain_values import Elsewhere

# Below this, a file for each rank costs more than sending the state to rank 0.
MIN_SPREAD_BYTES = 1 << 20

# By name, the rank and placement of each part of that state.
Parts = Mapping[str, list[tuple[int, Placement]]]
Source = tuple[int, str]


@dataclass(frozen=True)
class _Part:
    """What one rank has of a tensor."""

    rank: int
    name: str
    dtype: torch.dtype
    shape: torch.Size
    placement: Placement = field(default_factory=dict)
    # If set, it is a view of the state's bytes, with this offset and these strides.
    view: tuple[int, tuple[int, ...]] | None = None

    def fields(self) -> dict[str, Any]:
        if self.view is None:
            return {"name": self.name}
        offset, strides = self.view
        view = {"dtype": dtype_name(self.dtype), "sizes": self.shape, "strides": strides}
        return {"name": self.name, "view": view | {"offset": offset}}

    def within(self, state: Tensor) -> Tensor:
        if self.view is None:
            return state
        elements, (offset, strides) = state.view(self.dtype), self.view
        return elements.as_strided(self.shape, strides, int(elements.storage_offset()) + offset)


@dataclass(frozen=True)
class OnRanks(Elsewhere):
    dtype: torch.dtype
    shape: torch.Size
    parts: list[_Part]


Value = Tensor | SavedTensor | OnRanks


@dataclass
class _File:
    rank: int
    part: str
    entries: Mapping[str, _Part | SavedTensor]


class RankWriters:
    def __init__(
        self, stages: core.Pipeline, transaction: CheckpointTransaction, is_live: bool
    ) -> None:
        """Unless it `is_live`, the ranks write from their snapshots."""
        self._stages, self._transaction, self._is_live = stages, transaction, is_live
        # These are by rank and part of the checkpoint, and then by key.
        self._waiting: dict[tuple[int, str], dict[str, _Part | SavedTensor]] = defaultdict(dict)
        self._saved: list[tuple[str, str, SavedTensor]] = []
        self._refusing: set[int] = set()

    def describe(self, parts: Parts) -> dict[str, Tensor | OnRanks | None]:
        """Asks the ranks what they have. Only a sparse tensor comes with its values."""
        sources = [(rank, name) for name, each in parts.items() for rank, _ in each]
        shapes = self._read(dict.fromkeys(sources), only_shapes=True)
        described: dict[str, Tensor | OnRanks | None] = dict.fromkeys(parts)
        for name, each in parts.items():
            found = [(r, at, x) for r, at in each if (x := shapes[r, name]) is not None]
            own = [_Part(r, name, x.dtype, x.shape, at) for r, at, x in found]
            if found and found[0][2].is_sparse:
                described[name] = found[0][2]
            elif len(each) == 1 and own:
                described[name] = OnRanks(
                    own[0].dtype, own[0].shape, [replace(own[0], placement={})]
                )
            elif own := [part for part in own if part.shape.numel()]:
                described[name] = OnRanks(own[0].dtype, _whole_shape(own), own)
        return described

    def unpack(self, states: Iterable[object]) -> dict[str, ParameterState]:
        """By name, the state of Python optimisers. Only the pickles come to this process."""
        parts = [x.parts[0] for x in states if isinstance(x, OnRanks) and x.shape.numel()]
        heads = self._read({(x.rank, x.name): packed.LENGTH_BYTES for x in parts})
        heads = self._read({at: packed.head_length(_given(x)) for at, x in heads.items()})
        return {
            name: packed.unpack(_given(head), partial(_view_on, rank, name))
            for (rank, name), head in heads.items()
        }

    def add(self, part: str, key: str, value: Value) -> str:
        """Returns the key, made unique."""
        key = self._transaction.claim(part, key, value)
        if isinstance(value, Tensor):
            self._transaction.put(part, key, value)
        elif isinstance(value, SavedTensor):
            self._saved.append((part, key, replace(value, strides=None)))
        for own in value.parts if isinstance(value, OnRanks) else ():
            if own.placement:
                self._waiting[own.rank, SHARDS][
                    shard_key(part, key, value.shape, own.placement)
                ] = own
            else:
                self._waiting[own.rank, part][key] = own
        return key

    def flush(self) -> None:
        """The ranks write one file each at a time, so that Ctrl-C need not wait for all."""
        self._deal_saved()
        waiting, self._waiting = self._waiting, defaultdict(dict)
        queues: dict[int, list[_File]] = defaultdict(list)
        for (rank, part), entries in waiting.items():
            queues[rank] += [_File(rank, part, x) for x in in_groups(entries.items(), FILE_BYTES)]
        size = sum(count_bytes(x) for entries in waiting.values() for x in entries.values())
        for wave in zip_longest(*queues.values()):
            files = [file for file in wave if file is not None]
            for file in self._write_there(files) if size >= MIN_SPREAD_BYTES else files:
                self._write_here(file)
        self._transaction.flush()

    def _deal_saved(self) -> None:
        """What no stage has read yet is copied from file to file, by any rank that sees it."""
        saved, self._saved, ranks = self._saved, [], []
        if sum(count_bytes(value) for _, _, value in saved) >= restoring.MIN_DEALT_BYTES:
            ranks = restoring.ranks_that_see(self._stages, restoring.files_of(x[2] for x in saved))
        if not ranks:
            for part, key, value in saved:
                self._transaction.put(part, key, value.read())
        for rank, (part, key, value) in zip(cycle(ranks), saved):
            self._waiting[rank, part][key] = value

    @cached_property
    def _marker(self) -> Path:
        return self._transaction.make_marker()

    def _write_there(self, files: list[_File]) -> list[_File]:
        """Returns the files that their ranks have not written."""
        asked = [file for file in files if file.rank not in self._refusing]
        paths = [self._transaction.reserve(file.part) for file in asked]
        requests = [(x.rank, self._request(x, path)) for x, path in zip(asked, paths, strict=True)]
        replies = self._stages.write_snapshots(requests)
        for file, path, reply in zip(asked, paths, replies, strict=True):
            self._refusing.add(file.rank)
            with suppress(OSError):
                if not reply["refusal"]:
                    self._transaction.adopt(file.part, path, reply["size"], f"{reply['xxh3']:016x}")
                    self._refusing.remove(file.rank)
        return [file for file in files if file.rank in self._refusing]

    def _request(self, file: _File, path: Path) -> dict[str, Any]:
        header, keys = safetensors_header(file.entries)
        entries = [(key, file.entries[key]) for key in keys]
        return {
            "folder": fsencode(path.parent),
            "marker": self._marker.name,
            "file": path.name,
            "header": header,
            "entries": [
                x.fields() if isinstance(x, _Part) else {"stored": x.describe(key)}
                for key, x in entries
            ],
            "is_live": self._is_live,
        }

    def _write_here(self, file: _File) -> None:
        for group in in_groups(file.entries.items()):
            sources = [(x.rank, x.name) for x in group.values() if isinstance(x, _Part)]
            states = self._read(dict.fromkeys(sources))
            for key, x in group.items():
                value = (
                    x.within(_given(states[x.rank, x.name])) if isinstance(x, _Part) else x.read()
                )
                self._transaction.put(file.part, key, value)

    def _read(
        self, lengths: Mapping[Source, int | None], only_shapes: bool = False
    ) -> dict[Source, Tensor | None]:
        """The lengths are as in `ReadSnapshot`, or are all None."""
        names: dict[int, list[str]] = defaultdict(list)
        for rank, name in lengths:
            names[rank].append(name)
        requests = []
        for rank, own in names.items():
            request = {
                "state": {"names": own},
                "is_live": self._is_live,
                "only_shapes": only_shapes,
            }
            given = [n for name in own if (n := lengths[rank, name]) is not None]
            requests.append((rank, request | {"lengths": given}))
        replies = self._stages.read_snapshots(requests) if requests else []
        return {
            (rank, name): tensor
            for (rank, own), tensors in zip(names.items(), replies, strict=True)
            for name, tensor in zip(own, tensors, strict=True)
        }


def state_on_ranks(
    member: OptimizerAdapter, entries: list[Tensor | OnRanks | None]
) -> ParameterState:
    """As `member.state_in`, for an optimiser that keeps a tensor for each entry."""
    held: dict[int, OnRanks] = {}

    def on_meta(value: OnRanks) -> Tensor:
        held[id(placeholder := torch.empty(value.shape, dtype=value.dtype, device="meta"))] = value
        return placeholder

    state = member.state_in([on_meta(x) if isinstance(x, OnRanks) else x for x in entries]).state
    return ParameterState(tree_map_only(Tensor, lambda x: held.get(id(x), x), state))


def _view_on(
    rank: int, name: str, at: int, dtype: torch.dtype, shape: Any, strides: tuple[int, ...]
) -> OnRanks:
    part = _Part(rank, name, dtype, torch.Size(shape), view=(at // dtype.itemsize, strides))
    return OnRanks(dtype, part.shape, [part])


def _whole_shape(parts: list[_Part]) -> torch.Size:
    def ends(part: _Part) -> Iterator[int]:
        rows, cut = part.placement.get("rows"), part.placement.get("slice")
        for dim, size in enumerate(part.shape):
            if cut and cut["dim"] == dim:
                yield max(each["end"] for each in cut["ranges"])
            else:
                yield rows["end"] if rows and dim == 0 else size

    return torch.Size(map(max, zip(*map(ends, parts), strict=True)))


def _given(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor
