"""Keeps the caller's tensors in sync with the stages' copies."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from tugline._base.errors import CheckpointError, ConfigError
from tugline._base.native import core
from tugline._base.torch_private import (
    DisableTorchFunction,
    count_storage_users,
    disable_dispatch_modes,
    version_of,
)
from tugline._capture.dependencies import Dependencies
from tugline._capture.placeholders import off_target, placeholders_on
from tugline._capture.variables import laid_out, refuse_shared_memory
from tugline._cluster.handles import JobLock
from tugline._graphs.optimizer import StageOptimizer
from tugline._storage.shards import SavedTensor
from tugline._storage.tensors import in_groups
from tugline._storage.weights.weights import Weights
from tugline._train.access_hooks import (
    access_hooks_removed,
    add_access_hook,
    no_access_hooks,
    remove_access_hook,
    run_access_hooks,
)
from tugline._train.fingerprint import Fingerprint, is_compared
from tugline._train.optimizer_state import OptimizerMirror
from tugline._train.options import Settings
from tugline._train.restoring import restore


class Journal(Protocol):
    """The notifications that `JournaledStages` needs."""

    def wait_for_writers(self) -> None:
        """Waits for the checkpoint threads that read the model's tensors."""

    def stop_borrowing(self, names: list[str]) -> None:
        """The caller's tensors of those names are about to get newer values."""

    def restore(self, tensors: Mapping[str, SavedTensor]) -> None:
        """Has the stages read that state."""


class StateMirror:
    """Rank 0 works on the caller's own tensors where it can, and other ranks on copies.

    A copied tensor gets an access hook: the first access fetches its value, and the next call sends
    it back if it was written. A tensor on the meta device has its values in a file.
    """

    def __init__(
        self,
        stages: core.Pipeline | None,
        optimizer: StageOptimizer,
        weights: Weights,
        settings: Settings,
        turn: JobLock | None = None,
    ) -> None:
        """A job that is only planned has no `stages`."""
        self._settings, self._stages, self._weights = settings, stages, weights
        self._job_lock = turn or JobLock()
        self.journal: Journal | None = None
        # During a capture, this maps the id of each placeholder to the original tensor.
        self._originals: dict[int, Tensor] = {}
        self._synced: dict[str, Fingerprint] = {}
        self.changing: dict[str, Tensor] = {}
        # Rank 0 works on the shared tensors directly, and steps change some of them in place.
        self._shared: set[str] = set()
        self._changed_in_place: list[Fingerprint] | None = None
        # Steps change these on a stage, but the caller has their latest value.
        self._current: set[str] = set()
        # These need an access hook, and have none right now.
        self._unhooked: set[str] = set()
        # If more tensors than this use a storage, the caller holds an alias of it.
        self._known_users: dict[str, int] = {}
        self.optimizer = OptimizerMirror(optimizer, self)
        # Programs use these names, which also cover parameters outside the model.
        optimizer.name_of = self.name_of
        # A checkpoint's values for tensors that no capture has met yet.
        self.pending: dict[str, Tensor] = {}
        # By id, tensors that a checkpoint has filled. While one is unchanged, stages read it too.
        self._saved: dict[int, tuple[Fingerprint, SavedTensor]] = {}
        # These are the tensors that ops use and no scan finds, by id.
        self._unlisted: dict[int, tuple[str, Tensor]] = {}
        self._names: dict[int, str] = {}
        self._found: dict[str, Tensor] = {}

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            unnamed = f"<tensor {len(self._unlisted)}>", tensor
            return self._unlisted.setdefault(id(tensor), unnamed)[0]
        return self._names[id(tensor)]

    def learn_names(self, dependencies: Dependencies) -> None:
        self._found = dependencies.tensors
        self._names = {id(tensor): name for name, tensor in dependencies.tensors.items()}
        self._names.update((key, name) for key, (name, _) in self._unlisted.items())
        self._names.update((id(tensor), name) for name, tensor in self.changing.items())

    def refresh(self, dependencies: Dependencies | None = None) -> None:
        """Sends the caller's changes to the stages. `dependencies` reveals replaced tensors."""
        found = dependencies.tensors if dependencies else {}
        tensors = {name: found.get(name, synced.tensor) for name, synced in self._synced.items()}
        self.pull_from_other_pipelines(tensors.values())
        with no_access_hooks():
            stale = {n: t for n, t in tensors.items() if not self._synced[n].matches_unhooked(t)}
        if stale:
            self._send_changed(stale)
        if dependencies:
            self.learn_names(dependencies)
        self.optimizer.send_if_changed()

    def _send_changed(self, stale: dict[str, Tensor]) -> None:
        for name, tensor in stale.items():
            if tensor.is_meta:
                raise ConfigError(
                    f"{name} was changed or replaced, but it is on the meta device and has no "
                    "values; put a tensor on the CPU in its place"
                )
        replaced = {n: t for n, t in stale.items() if t is not self._synced[n].tensor}
        trained = {name: replaced[name] for name in replaced.keys() & self.changing.keys()}
        # The caller may still hold what it has replaced, and the optimiser its state.
        self._pull(list(trained))
        if any(isinstance(tensor, nn.Parameter) for tensor in trained.values()):
            self.optimizer.pull()
        for name in replaced:
            remove_access_hook(self._synced[name].tensor, self._on_access)
            self._known_users.pop(name, None)
        self.changing |= trained
        self._send(stale)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        self.pull_from_other_pipelines(self._found.values())
        with access_hooks_removed(self.synced_tensors().values(), self._on_access):
            target = self._settings.target
            if (moved := off_target(self._found.values(), target)) and self.journal:
                self.journal.wait_for_writers()
            try:
                empty = self._weights.empty_tensors()
                with placeholders_on(moved + empty, target.device) as originals:
                    self._originals = {id(tensor): originals[id(tensor)] for tensor in moved}
                    yield
            finally:
                self._originals = {}
                # Autograd counts a captured in-place op as a write, though nothing was written.
                for synced in self._synced.values():
                    synced.version = version_of(synced.tensor)

    def initial_value(self, tensor: Tensor) -> Tensor:
        return self._weights.initial_value(self._originals.get(id(tensor), tensor))

    def saved_value(self, tensor: Tensor) -> SavedTensor | None:
        """The `initial_value` of a tensor on the meta device, if it is in files."""
        return self._weights.saved_value(tensor) if tensor.is_meta else None

    def current_value(self, tensor: Tensor) -> Tensor:
        """The result is valid until the next call to the stages."""
        name = self._names.get(id(tensor), "")
        is_outdated = (
            self._stages is not None and self._is_outdated(name) and self.changing[name] is tensor
        )
        return self._fetch_value(name) if is_outdated else self.initial_value(tensor)

    def value_at(self, name: str, captured: Tensor) -> Tensor:
        """Returns the `current_value` of the tensor that has the name now."""
        tensor = self._found.get(name, captured)
        self.pull_from_other_pipelines([tensor])
        with no_access_hooks():
            return self.current_value(tensor).detach()

    def adopt(self, planned: core.Planned, tensors: dict[str, Tensor]) -> None:
        """Sends what a new program needs and the stages lack."""
        used = {name: tensors[name] for name in planned.state}
        with no_access_hooks():
            refuse_shared_memory(used, {*planned.changing, *self.changing})
        for name in used.keys() & self.pending.keys():
            if used[name].shape != self.pending[name].shape:
                raise CheckpointError(f"{name} had another shape when the checkpoint was saved")
            self._overwrite(used[name], self.pending.pop(name))
            self._synced.pop(name, None)
        newly_changing = {n: used[n] for n in planned.changing if n not in self.changing}
        self.changing |= newly_changing
        self._send({n: t for n, t in used.items() if n not in self._synced or n in newly_changing})
        if newly_changing:
            self.optimizer.send(newly_changing)

    def pull_from_other_pipelines(self, tensors: Iterable[Tensor]) -> None:
        """Fetches any newer values that another open pipeline has for those tensors."""
        run_access_hooks(tensors, but_for=self._on_access)

    def synced_tensors(self) -> dict[str, Tensor]:
        return {name: synced.tensor for name, synced in self._synced.items()}

    def reload(self, values: list[tuple[Tensor, SavedTensor]], pending: dict[str, Tensor]) -> None:
        """Gives the caller's tensors those values, and the stages all of the caller's state."""
        self._saved = {}
        for tensor, value in values:
            self._fill(tensor, value.like(tensor))
        self.pending = pending
        self._send(self.synced_tensors())
        self.optimizer.send(self.changing)

    def _fill(self, tensor: Tensor, value: SavedTensor) -> None:
        if tensor.is_meta:
            self._weights.refill(tensor, value)
        elif value.is_expanded():
            self._overwrite(tensor, value.read())
        else:
            with no_access_hooks(), torch.inference_mode(tensor.is_inference()):
                value.copy_to(tensor.detach())
            if tensor.is_cpu and len(self._stages.nodes() if self._stages else ()) > 1:
                self._saved[id(tensor)] = Fingerprint.of(tensor, compares=True), value

    def _value_to_send(self, tensor: Tensor) -> Tensor | SavedTensor:
        if tensor.is_meta:
            saved = self._weights.saved_value(tensor)
            return (
                saved.like(tensor) if saved else like(tensor, self._weights.initial_value(tensor))
            )
        filled, saved = self._saved.pop(id(tensor), (None, None))
        return saved if filled and saved and filled.matches(tensor) else tensor

    def _overwrite(self, tensor: Tensor, value: Tensor) -> None:
        with no_access_hooks():
            if tensor.is_meta:
                self._weights.refill(tensor, value)
            elif not (0 in tensor.stride() and torch.equal(tensor.cpu(), value.cpu())):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(value)

    def value_of(self, tensor: Tensor) -> Tensor:
        """Returns the value on the host. It is valid until the next call to the stages."""
        name = self._names.get(id(tensor), "")
        if tensor.is_meta and name in self._synced:
            return self._fetch_value(name)
        value = self.value_at("", tensor)
        if value.is_meta:
            raise ConfigError(
                "the model has got a tensor on the meta device since the pipeline was opened, "
                "and nothing fills it; open a new pipeline"
            )
        return value.cpu()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps a run of the stages, after which the caller's copies are out of date."""
        if self._changed_in_place is None:
            self._changed_in_place = [self._synced[n] for n in self._shared & self.changing.keys()]
        own = [synced.tensor for synced in self._changed_in_place]
        # The caller's kernels may still read the weights.
        wait_for(own[:1])
        self._current.clear()
        self.optimizer.add_hook()
        for name in self._unhooked & self.changing.keys():
            self._synced[name].digest = None
        try:
            yield
        finally:
            # Autograd and other pipelines rely on the version counters.
            torch.autograd.graph.increment_version(own)
            for synced in self._changed_in_place:
                synced.version += not synced.tensor.is_inference()

    def restore_hooks(self) -> None:
        """Call this before control returns to the caller's code."""
        for name in [*self._unhooked]:
            synced = self._synced[name]
            if self._has_alias(name):
                # An access through the alias would trigger no hook.
                self._pull([name])
                if self._synced[name].digest is None and self._synced[name].matches(synced.tensor):
                    self._synced[name] = self._fingerprint(name, synced.tensor, compares=True)
            elif self._is_outdated(name) or synced.matches(synced.tensor):
                synced.digest = None
                add_access_hook(synced.tensor, self._on_access)
                self._unhooked.remove(name)

    def write_back(self) -> None:
        """Updates the caller's weights and buffers."""
        self._pull(list(self.changing))

    def remove_hooks(self) -> None:
        for synced in self._synced.values():
            remove_access_hook(synced.tensor, self._on_access)
        self.optimizer.remove_hooks()

    def reset(self) -> None:
        """Forgets everything, before the stages restart. They must not have trained yet."""
        self.write_back()
        for synced in self._synced.values():
            remove_access_hook(synced.tensor, self._on_access)
        self.optimizer.reset()
        self._synced, self.changing, self._shared, self._unhooked = {}, {}, set(), set()
        self._changed_in_place = None

    def _on_access(self, tensor: Tensor) -> None:
        with self.accessing():
            names = [n for n in [self._names.get(id(tensor))] if n in self._synced]
            if not names or self._synced[names[0]].tensor is not tensor:
                names = [name for name, synced in self._synced.items() if synced.tensor is tensor]
            self._pull(names)
            remove_access_hook(tensor, self._on_access)
            for name in names:
                if self._synced[name].matches(tensor):
                    self._synced[name] = self._fingerprint(name, tensor, compares=True)
                self._unhooked.add(name)

    @contextmanager
    def accessing(self) -> Iterator[None]:
        """Wraps an access hook, which may run at any point, even during a capture."""
        with self._job_lock, disable_dispatch_modes(), DisableTorchFunction():
            yield

    def _is_outdated(self, name: str) -> bool:
        return name in self.changing and name not in self._shared and name not in self._current

    def _pull(self, names: list[str]) -> None:
        outdated = {n: self.changing[n] for n in names if self._is_outdated(n)}
        for group in in_groups(each for each in outdated.items() if not each[1].is_meta):
            values = self.fetch(list(group))
            if self.journal:
                self.journal.stop_borrowing(list(group))
            for (name, tensor), value in zip(group.items(), values, strict=True):
                assert value is not None
                self._overwrite(tensor, value)
                self._synced[name] = self._fingerprint(name, tensor, compares=False)
                self._current.add(name)

    def _fingerprint(self, name: str, tensor: Tensor, compares: bool) -> Fingerprint:
        if name in self._shared:
            self._changed_in_place = None
        return Fingerprint.of(tensor, compares)

    def _has_alias(self, name: str) -> bool:
        with no_access_hooks():
            users = count_storage_users(self._synced[name].tensor)
        return users > self._known_users[name] + (name in self._shared)

    def fetch(self, names: list[str]) -> list[Tensor | None]:
        if self._stages is None or not names:
            return [None] * len(names)
        if self._job_lock.is_inherited:
            raise ConfigError(
                f"{names[0]} is on a stage, which a forked process cannot reach; read it between "
                "the last step and the fork"
            )
        return self._stages.fetch(names)

    def _fetch_value(self, name: str) -> Tensor:
        [value] = self.fetch([name])
        assert value is not None
        return value

    def store(self, tensors: Mapping[str, Tensor | SavedTensor], forgotten: list[str]) -> None:
        """The stages first drop what they hold under the names in `forgotten`."""
        if self._stages is None:
            return
        if forgotten:
            self._stages.forget(forgotten)
        if saved := {name: x for name, x in tensors.items() if isinstance(x, SavedTensor)}:
            self.journal.restore(saved) if self.journal else restore(self._stages, saved)
        for group in in_groups((n, x) for n, x in tensors.items() if isinstance(x, Tensor)):
            wait_for(group.values())
            self._stages.store(list(group), list(group.values()))

    def _can_share(self, name: str, tensor: Tensor) -> bool:
        if self._stages is None or not self._settings.trains_in_place or tensor.is_meta:
            return False
        is_there = tensor.is_cuda == (self._settings.job["gpu"] is not None)
        # A program counts offsets from the start of a storage, and a step may roll a buffer back.
        is_whole = tensor.storage_offset() == 0 and (
            tensor.is_cpu or isinstance(tensor, nn.Parameter)
        )
        return bool(
            is_there
            and is_whole
            and 0 not in tensor.stride()
            and self._stages.is_whole_on_rank_0(name)
        )

    def _share(self, stages: core.Pipeline, tensors: dict[str, Tensor]) -> None:
        wait_for(tensors.values())
        values = {name: self._value_to_send(tensor) for name, tensor in tensors.items()}
        saved = {name: x for name, x in values.items() if isinstance(x, SavedTensor)}
        if saved:
            restore(stages, saved, skips_rank_0=True)
            stages.share_with_rank_0(list(saved), [tensors[name] for name in saved])
        for group in in_groups(each for each in tensors.items() if each[0] not in saved):
            stages.share(list(group), list(group.values()))

    def _send(self, tensors: dict[str, Tensor]) -> None:
        weights = self._weights
        with no_access_hooks():
            for name in tensors.keys() - self._known_users.keys():
                # Weights that were read from one file may all share its storage.
                is_part = tensors[name].untyped_storage().nbytes() > tensors[name].nbytes
                self._known_users[name] = count_storage_users(tensors[name]) if is_part else 1
            shared = {name: t for name, t in tensors.items() if self._can_share(name, t)}
            self._shared = (self._shared - tensors.keys()) | shared.keys()
            self._changed_in_place = None
            at_hand = {n: t for n, t in tensors.items() if not weights.is_in_a_file(t)}
            saved: dict[str, SavedTensor] = {}
            # This goes group by group, because values for meta tensors may have to be computed.
            for group in in_groups((n, t) for n, t in at_hand.items() if n not in shared):
                values = {name: self._value_to_send(t) for name, t in group.items()}
                saved |= {name: x for name, x in values.items() if isinstance(x, SavedTensor)}
                self.store({name: x for name, x in values.items() if name not in saved}, [])
            self.store(saved, [])
            stored = [
                weights.describe(name, t) for name, t in tensors.items() if name not in at_hand
            ]
            if self._stages is not None and stored:
                self._stages.load({"tensors": stored})
            if self._stages is not None and shared:
                self._share(self._stages, shared)
        planner = self._settings.planner
        for name, tensor in tensors.items():
            is_only_copy = name in shared and planner["replicas"] == planner["tensor_parallel"] == 1
            is_hooked = name in self.changing or not is_compared(tensor)
            self._synced[name] = Fingerprint.of(tensor, compares=not (is_only_copy or is_hooked))
            self._current.add(name)
            if is_hooked and not (is_only_copy or tensor.is_meta or self._stages is None):
                self._unhooked.add(name)
            else:
                remove_access_hook(tensor, self._on_access)
                self._unhooked.discard(name)


def wait_for(tensors: Iterable[Tensor]) -> None:
    """A stage has its own stream, which would not wait for the caller's kernels."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def like(tensor: Tensor, value: Tensor) -> Tensor:
    """Returns the value with the tensor's strides, because strides choose kernels."""
    if value.stride() == tensor.stride():
        return value
    return laid_out(value, tensor.stride(), "cpu")
