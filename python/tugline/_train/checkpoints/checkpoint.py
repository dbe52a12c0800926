"""Saves and loads all that a pipeline's next step depends on, whatever its layout."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import CheckpointError, NodeError, suggestion
from tugline._base.native import core
from tugline._base.torch_private import tree_map_only
from tugline._cluster.handles import deferring_interrupt
from tugline._graphs.optimizer import Entries, ParameterState, StageOptimizer, entries_of
from tugline._sparse.embedding import rows_are_loaded, tables_in
from tugline._storage.files import File
from tugline._storage.shards import SavedTensor
from tugline._storage.tensors import Sized, in_groups
from tugline._train.access_hooks import no_access_hooks
from tugline._train.checkpoints.folder import (
    SHARDS,
    Checkpoint,
    CheckpointTransaction,
    checkpoint_transaction,
)
from tugline._train.checkpoints.plain_values import NotPlainError, decode, encode, is_plain
from tugline._train.checkpoints.rank_writers import RankWriters, Value, state_on_ranks
from tugline._train.checkpoints.tables import loading_tables, write_tables
from tugline._train.fingerprint import Fingerprint
from tugline._train.python_optimizer import PythonOptimizer
from tugline._train.restoring import restore, saved_for_stages, verified_by_ranks
from tugline._train.state import StateMirror, like

_KIND = "pipeline"
# The ranks verify these parts together.
_LARGE = "weights", "frozen", "optimizer", "others", SHARDS

Refill = Callable[[core.Pipeline], None]


class _Inventory:
    """The tensors that a checkpoint holds, by their keys there."""

    def __init__(self, model: nn.Module, optimizer: StageOptimizer, state: StateMirror) -> None:
        members = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        with no_access_hooks():
            entries = model.state_dict(keep_vars=True)
        self.own: dict[str, Tensor] = {k: v for k, v in entries.items() if id(v) in members}
        # What `get_extra_state` and hooks add.
        self.computed = {key: value for key, value in entries.items() if key not in self.own}
        self.key_of = {id(tensor): key for key, tensor in reversed(self.own.items())}
        # These are tensors outside the model that the optimiser trains, or that steps write.
        self.trained: dict[str, Tensor] = {}
        self.written: dict[str, Tensor] = {}
        for index, group in enumerate(optimizer.groups()):
            for place, parameter in enumerate(group):
                self._add(self.trained, f"param_groups.{index}.{place}", parameter)
        for name, tensor in state.changing.items():
            self._add(self.written, name, tensor)
        self.groups = [[self.key_of[id(p)] for p in group] for group in optimizer.groups()]

    def _add(self, tensors: dict[str, Tensor], key: str, tensor: Tensor) -> None:
        if id(tensor) not in self.key_of:
            self.key_of[id(tensor)], tensors[key] = key, tensor


@dataclass
class _Frozen:
    """Files that hold the parameters which are not trained."""

    tensors: dict[str, Fingerprint]
    files: list[File]

    def hold(self, tensors: dict[str, Tensor]) -> bool:
        return (
            tensors.keys() == self.tensors.keys()
            and all(self.tensors[key].matches(tensor) for key, tensor in tensors.items())
            and all(file.is_intact() for file in self.files)
        )


class Checkpoints:
    def __init__(
        self, model: nn.Module, optimizer: StageOptimizer, state: StateMirror, stages: core.Pipeline
    ) -> None:
        self.model, self.optimizer, self.state, self.stages = model, optimizer, state, stages
        self.frozen = _Frozen({}, [])
        self.skipped_steps = 0

    def inventory(self) -> _Inventory:
        return _Inventory(self.model, self.optimizer, self.state)

    def verify(self, saved: Checkpoint) -> None:
        saved.verify(partial(verified_by_ranks, self.stages))

    def load(
        self,
        saved: Checkpoint,
        hyperparameters: list[Entries] | None,
        begin: Callable[[], None] = lambda: None,
    ) -> None:
        """Checks a verified checkpoint, calls `begin`, and only then changes the state."""
        folder, inventory = saved.folder, self.inventory()
        self.state.pull_from_other_pipelines(inventory.own.values())
        contents, weights = saved.contents, saved.saved("weights") | saved.saved("frozen")
        _check_fit(folder, inventory.own, weights, contents["computed_keys"], inventory.computed)
        self._check_optimizer(folder, contents, inventory)
        others = dict(saved.saved("others"))
        known = inventory.trained | {k: t for k, t in inventory.written.items() if k in others}
        _check_fit(folder, known, {key: others[key] for key in known if key in others})
        values = [(tensor, weights[key]) for key, tensor in inventory.own.items()]
        values += [(tensor, others.pop(key)) for key, tensor in known.items()]
        computed = tree_in(saved, "computed")

        parameters = [p for group in self.optimizer.groups() for p in group]
        held = {p: _state_in(saved, inventory.key_of[id(p)], p) for p in parameters}

        with loading_tables(saved, tables_in(self.model)) as switch_tables, deferring_interrupt():
            begin()
            switch_tables()
            if computed:
                with no_access_hooks(), rows_are_loaded():
                    self.model.load_state_dict(computed, strict=False)
            with self.state.optimizer.no_access_hooks():
                entries = {p: ParameterState({}, x.group, x.attributes) for p, x in held.items()}
                self.optimizer.replace_state(entries, hyperparameters or [])
            self.state.optimizer.defer(held)
            self.skipped_steps = contents.get("skipped_steps", 0)
            self.stages.resume(contents["steps_done"], contents["seed"])
            self.state.reload(values, {key: each.read() for key, each in others.items()})
        frozen = {key: Fingerprint.of(inventory.own[key]) for key in saved.saved("frozen")}
        self.frozen = _Frozen(frozen, saved.files.get("frozen", []))

    def _check_optimizer(self, folder: Path, contents: Any, inventory: _Inventory) -> None:
        if contents["optimizer"] != self.optimizer.family:
            raise CheckpointError(
                f"{folder} has the state of {contents['optimizer']}, and the optimizer is "
                f"{self.optimizer.family}"
            )
        saved, own = (
            {key: index for index, group in enumerate(groups) for key in group}
            for groups in (contents["groups"], inventory.groups)
        )
        for key in saved | own:
            if saved.get(key) != own.get(key):
                places = [f"group {p[key]}" if key in p else "no group" for p in (saved, own)]
                raise CheckpointError(
                    f"{key} was in {places[0]} of the optimizer when {folder} was saved, and is in "
                    f"{places[1]} now"
                )


class PendingSave:
    """The state to save. With `snapshots`, another thread may write it while training continues."""

    def __init__(
        self,
        owner: Checkpoints,
        extra: Any,
        snapshots: bool,
        record: dict[str, Any] | None = None,
        loop_state: dict[str, Any] | None = None,
    ) -> None:
        """A `Recovery` adds `record` to the contents, and its objects' `loop_state`."""
        self._owner, self._inventory = owner, owner.inventory()
        owner.state.pull_from_other_pipelines(self._inventory.own.values())
        self._skipped_steps, self._record = owner.skipped_steps, record or {}
        self._tables = tables_in(owner.model)
        self.tables_are_free = threading.Event()
        if not self._tables:
            self.tables_are_free.set()
        with no_access_hooks(), owner.state.optimizer.no_access_hooks():
            self._collect({"extra": extra, "state": loop_state or {}}, snapshots)

    def _collect(self, trees: dict[str, Any], snapshots: bool) -> None:
        owner = self._owner
        inventory, state, optimizer = self._inventory, owner.state, owner.optimizer
        self._steps_done, self._seed = owner.stages.steps_done, owner.stages.seed
        self._names = {id(tensor): name for name, tensor in state.changing.items()}
        self._parameters = {id(p): p for group in optimizer.groups() for p in group}
        self._tensors = {
            inventory.key_of[id(t)]: t
            for t in (inventory.own | inventory.trained | inventory.written).values()
        }
        self._frozen = {
            key: Fingerprint.of(tensor)
            for key, tensor in inventory.own.items()
            if isinstance(tensor, nn.Parameter)
            and id(tensor) not in self._names
            and not (tensor.requires_grad and id(tensor) in self._parameters)
        }
        frozen = {key: synced.tensor for key, synced in self._frozen.items()}
        self._frozen_files = owner.frozen.files if owner.frozen.hold(frozen) else []
        # These are saved without a copy. A meta tensor cannot change, but seems to in a capture.
        self._live_frozen = {
            key: synced
            for key, synced in self._frozen.items()
            if not (self._frozen_files or synced.tensor.is_meta)
        }

        def kept(tree: Any) -> Any:
            return tree_map_only(Tensor, lambda t: t.detach().clone(), tree) if snapshots else tree

        # The caller has the current value of every tensor that no stage changes.
        own = [
            t
            for k, t in self._tensors.items()
            if id(t) not in self._names and k not in self._frozen
        ]
        self._values = {id(t): state.saved_value(t) or kept(state.initial_value(t)) for t in own}
        self._held = {
            id(t): ParameterState(
                saved.state
                if (saved := state.optimizer.deferred(t))
                else kept(optimizer.member_of(t).callers_state(t))
            )
            for t in own
        }
        self._saved_frozen = {key: state.saved_value(tensor) for key, tensor in frozen.items()}
        self._pending = dict(state.pending)
        self._tree_tensors: list[tuple[str, Tensor]] = []
        entries = map(entries_of, optimizer.param_groups)
        groups = [
            {key: value for key, value in each.items() if is_plain(value)} for each in entries
        ]
        trees = trees | {"computed": inventory.computed, "groups": groups}
        self._trees = {"dict": [[name, self._encode(tree, name)] for name, tree in trees.items()]}

        changing = [t for t in self._tensors.values() if id(t) in self._names]
        names, self._is_live = (
            [name for t in changing for name in self._names_for(t)],
            not snapshots,
        )
        if snapshots:
            owner.stages.take_snapshot(names)
            self._synced = state.synced_tensors()
            self._unsaved = {
                name: state.initial_value(tensor) if tensor.is_meta else kept(tensor)
                for name, tensor in self._synced.items()
                if id(tensor) not in inventory.key_of
            }
        # A recovery during the snapshot may have changed the layout.
        self._parts = {name: owner.stages.parts_of(name) for name in names}

    def write(self, folder: Path, written: int | None = None) -> None:
        owner, inventory = self._owner, self._inventory
        keys: dict[int, list[tuple[str, str]]] = {}
        for part, tensors in (
            ("weights", inventory.own),
            ("others", inventory.trained | inventory.written),
        ):
            for key, tensor in tensors.items():
                keys.setdefault(id(tensor), []).append((part, key))
        with no_access_hooks(), checkpoint_transaction(folder) as transaction:
            write_tables(transaction, self._tables)
            self.tables_are_free.set()
            writers = RankWriters(owner.stages, transaction, self._is_live)
            frozen = self._write_frozen(transaction, writers)
            states = {}
            for key, value, held in self._states(writers):
                for place in keys[id(self._tensors[key])]:
                    writers.add(*place, value)
                if held is not None and (fields := {n: v for n, v in vars(held).items() if v}):
                    states[key] = encoded(fields, key, partial(writers.add, "optimizer"))
            writers.flush()
            for key, tensor in self._pending.items():
                transaction.add("others", key, tensor)
            for key, tensor in self._tree_tensors:
                transaction.add("nests", key, tensor)
            contents = {
                "steps_done": self._steps_done,
                "skipped_steps": self._skipped_steps,
                "seed": self._seed,
                "optimizer": owner.optimizer.family,
                "groups": inventory.groups,
                "optimizer_state": states,
                "computed_keys": list(inventory.computed),
                "nests": self._trees,
            }
            self._written = transaction.commit(_KIND, contents | self._record, written)
        owner.frozen = frozen

    def refill_from(self, folder: Path) -> Refill:
        """Returns a function that restores new stages from the checkpoint in that folder."""
        synced, unsaved, key_of = self._synced, self._unsaved, self._inventory.key_of
        changing, optimizer = set(self._names.values()), self._owner.optimizer
        written = self._written

        def refill(stages: core.Pipeline) -> None:
            saved = open_checkpoint(folder)
            if saved.written != written:
                raise CheckpointError(f"{folder} is no longer the checkpoint that this job wrote")
            saved.verify(partial(verified_by_ranks, stages))
            values = saved.saved("weights") | saved.saved("frozen") | saved.saved("others")
            state: dict[str, Tensor | SavedTensor] = {}
            for name, tensor in synced.items():
                key = key_of.get(id(tensor), "")
                state[name] = values[key].like(tensor) if key else like(tensor, unsaved[name])
                if name in changing:
                    held = _state_in(saved, key, tensor)
                    state |= saved_for_stages(optimizer.member_of(tensor), name, held)
            restore(stages, {name: x for name, x in state.items() if isinstance(x, SavedTensor)})
            for group in in_groups((n, x) for n, x in state.items() if isinstance(x, Tensor)):
                core.Pipeline.store(stages, list(group), list(group.values()))

        return refill

    def _encode(self, tree: Any, path: str) -> Any:
        def keep(place: str, tensor: Tensor) -> str:
            key = f"{place!a:.100}#{len(self._tree_tensors)}".replace("'", "")
            self._tree_tensors.append((key, tensor.detach().clone()))
            return key

        return encoded(tree, path, keep)

    def _names_for(self, tensor: Tensor) -> list[str]:
        name = self._names[id(tensor)]
        is_trained = id(tensor) in self._parameters
        member = self._owner.optimizer.member_of(tensor)
        return [name, *(member.state_names(name) if is_trained else ())]

    def _states(self, writers: RankWriters) -> Iterator[tuple[str, Value, ParameterState | None]]:
        """Yields the value and optimiser state of each tensor that is not frozen."""
        for key, tensor in self._tensors.items():
            if id(tensor) in self._values:
                yield key, self._values[id(tensor)], self._held[id(tensor)]
        member_of, described = self._owner.optimizer.member_of, writers.describe(self._parts)
        changing = {key: t for key, t in self._tensors.items() if id(t) in self._names}
        packed = [t for t in changing.values() if isinstance(member_of(t), PythonOptimizer)]
        unpacked = writers.unpack(described[n] for t in packed for n in self._names_for(t)[1:])
        for key, tensor in changing.items():
            name, *entries = self._names_for(tensor)
            if isinstance(member := member_of(tensor), PythonOptimizer):
                held = unpacked.get(entries[0]) if entries else None
            else:
                held = state_on_ranks(member, [described[x] for x in entries]) if entries else None
            if (value := described[name]) is None:
                assert tensor.numel() == 0, name
                value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            yield key, value, held

    def _write_frozen(self, transaction: CheckpointTransaction, writers: RankWriters) -> _Frozen:
        for file in self._frozen_files:
            transaction.reuse("frozen", file)
        for key, synced in ({} if self._frozen_files else self._frozen).items():
            value = self._saved_frozen[key] or self._owner.state.initial_value(synced.tensor)
            writers.add("frozen", key, value)
        writers.flush()
        for key, synced in self._live_frozen.items():
            if not synced.matches(synced.tensor):
                raise CheckpointError(f"{key} was changed while a checkpoint was being written")
        return _Frozen(self._frozen, transaction.files.get("frozen", []))


def open_checkpoint(folder: Path) -> Checkpoint:
    """`tree_in` can read it at once. All else must wait for `Checkpoints.verify`."""
    return Checkpoint(folder, _KIND, _LARGE)


@contextmanager
def explaining_losses(stages: core.Pipeline) -> Iterator[None]:
    """Wraps requests to the ranks, whose failure says less of a lost node than the job can."""
    try:
        yield
    except NodeError:
        stages.throw_first_cause()
        raise


def tree_in(saved: Checkpoint, name: str) -> Any:
    """Decodes the pytree "extra", "computed", "groups" or "state". Returns None if it is absent."""
    tree = dict(saved.contents["nests"]["dict"]).get(name)
    return decode(tree, lambda key: saved.saved("nests")[key].read())


def encoded(tree: Any, path: str, keep: Callable[[str, Any], str]) -> Any:
    try:
        return encode(tree, path, keep)
    except NotPlainError as error:
        raise CheckpointError(str(error)) from None


def _state_in(saved: Checkpoint, key: str, parameter: Tensor) -> ParameterState:
    """The tensors of its `state`, except scalars, stay in their files."""

    def saved_at(name: str) -> Tensor | SavedTensor:
        value = saved.saved("optimizer")[name]
        if not value.shape:
            return value.read()
        return value.like(parameter) if value.shape == parameter.shape else value

    fields = dict(saved.contents["optimizer_state"].get(key, {"dict": []})["dict"])
    return ParameterState(
        **{
            name: decode(
                each,
                lambda at: saved.saved("optimizer")[at].read(),
                saved_at if name == "state" else None,
            )
            for name, each in fields.items()
        }
    )


def _check_fit(
    folder: Path,
    own: Mapping[str, Tensor],
    saved: Mapping[str, Sized],
    saved_computed: Any = (),
    computed: Any = (),
) -> None:
    have, need = dict.fromkeys([*saved, *saved_computed]), dict.fromkeys([*own, *computed])
    other = "; it is of another model"
    for key in need:
        if key not in have or (key in own) != (key in saved):
            raise CheckpointError(
                f"{folder} lacks {key}{suggestion(key, have.keys() - need) or other}"
            )
    for key in have:
        if key not in need:
            raise CheckpointError(f"{folder} has {key}, which the model lacks{other}")
    for key, tensor in own.items():
        if (tensor.dtype, tensor.shape) != (saved[key].dtype, saved[key].shape):
            raise CheckpointError(
                f"{key} is {saved[key].dtype} {list(saved[key].shape)} in {folder}, and "
                f"{tensor.dtype} {list(tensor.shape)} in the model"
            )
