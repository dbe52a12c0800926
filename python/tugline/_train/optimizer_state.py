"""Keeps the caller's `optimizer.state` in sync with the stages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

from torch import Tensor

from tugline._base.torch_private import tree_map_only
from tugline._graphs.optimizer import OptimizerAdapter, ParameterState, StageOptimizer
from tugline._storage.shards import SavedTensor
from tugline._storage.tensors import in_groups
from tugline._train.access_hooks import HookedState
from tugline._train.fingerprint import digest_of
from tugline._train.restoring import saved_for_stages


class Owners(Protocol):
    """The stages, which hold the state."""

    # By name, the tensors that steps change.
    changing: dict[str, Tensor]

    def fetch(self, names: list[str]) -> list[Tensor | None]: ...
    def store(self, tensors: Mapping[str, Tensor | SavedTensor], forgotten: list[str]) -> None: ...
    def accessing(self) -> AbstractContextManager[None]: ...


class OptimizerMirror:
    """Mirrors each optimiser separately, so that reading one's state fetches no other's."""

    def __init__(self, optimizer: StageOptimizer, owners: Owners) -> None:
        self._mirrors = [_MemberMirror(member, optimizer, owners) for member in optimizer.members]

    def add_hook(self) -> None:
        for mirror in self._mirrors:
            mirror.add_hook()

    def remove_hooks(self) -> None:
        for mirror in self._mirrors:
            mirror.remove_hooks()

    @contextmanager
    def no_access_hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for mirror in self._mirrors:
                stack.enter_context(mirror.no_access_hooks())
            yield

    def pull(self, moves: bool = False) -> None:
        """If it `moves` the state, the stages drop theirs as it arrives, and no step may follow."""
        for mirror in self._mirrors:
            mirror.pull(moves)

    def is_behind(self) -> bool:
        """Whether `pull` has anything to do."""
        return any(mirror.is_behind() for mirror in self._mirrors)

    def reset(self) -> None:
        """Takes the stages' state, before they restart."""
        for mirror in self._mirrors:
            mirror.reset()

    def defer(self, held: Mapping[Tensor, ParameterState]) -> None:
        """Leaves a checkpoint's state in its files, until a stage or the caller needs it."""
        for mirror in self._mirrors:
            mirror.defer(held)

    def deferred(self, parameter: Tensor) -> ParameterState | None:
        return next((x.saved[parameter] for x in self._mirrors if parameter in x.saved), None)

    def send_if_changed(self) -> None:
        for mirror in self._mirrors:
            mirror.send_if_changed()

    def send(self, parameters: Mapping[str, Tensor]) -> None:
        """Replaces the stages' state for those parameters with the caller's."""
        for mirror in self._mirrors:
            mirror.send(parameters)


class _MemberMirror:
    """The first access fetches the whole state, and the next call sends it back if it changed."""

    def __init__(self, optimizer: OptimizerAdapter, whole: StageOptimizer, owners: Owners) -> None:
        self._optimizer, self._whole, self._owners = optimizer, whole, owners
        self._state: HookedState | None = None
        # This is the digest of the state when the caller accessed it.
        self._digest: bytes | None = None
        # This is state with saved tensors in it. The caller's optimiser does not have it yet.
        self.saved: dict[Tensor, ParameterState] = {}

    def add_hook(self) -> None:
        source = self._optimizer.source
        if self._state is None or self._is_replaced():
            self._state = source.state = HookedState(dict, source.state.items())
        self._state.hook, self._digest = self._on_access, None

    def remove_hooks(self) -> None:
        if self._state is not None:
            self._state.hook = None
            if not self._is_replaced():
                self._optimizer.source.state = self._state.copy()
        self._state = None

    @contextmanager
    def no_access_hooks(self) -> Iterator[None]:
        state = HookedState() if self._state is None else self._state
        hook: Callable[[], None] | None = state.hook
        state.hook = None
        try:
            yield
        finally:
            state.hook = hook

    def pull(self, moves: bool = False) -> None:
        if self._state is None or self._state.hook is None:
            return
        if not self._is_replaced():
            with self.no_access_hooks():
                self._fetch(moves)
                for parameter in [each for each in self.saved if not each.is_meta]:
                    state = tree_map_only(
                        SavedTensor, SavedTensor.read, self.saved[parameter].state
                    )
                    self._optimizer.source.state[parameter] = state
                    del self.saved[parameter]
        self._state.hook = None

    def is_behind(self) -> bool:
        if self._state is None or self._state.hook is None or self._is_replaced():
            return False
        return any(not each.is_meta for each in (*self._real().values(), *self.saved))

    def reset(self) -> None:
        saved, self.saved = self.saved, {}
        self.pull()
        self.remove_hooks()
        if saved:
            self.defer(saved)

    def defer(self, held: Mapping[Tensor, ParameterState]) -> None:
        own = (p for p, each in held.items() if each.state)
        self.saved = {p: held[p] for p in own if self._whole.member_of(p) is self._optimizer}
        self.add_hook()

    def send_if_changed(self) -> None:
        if self._state is None:
            return
        if self._is_replaced():
            self.saved = {}
            self.send(self._owners.changing)
        elif self._state.hook is None and self._digest != self._current_digest():
            self.send(self._real())

    def send(self, parameters: Mapping[str, Tensor]) -> None:
        own = self._own(parameters)
        names = [entry for name in own for entry in self._optimizer.state_names(name)]
        tensors: dict[str, Tensor | SavedTensor] = {
            **self._tensors_of({name: p for name, p in own.items() if p not in self.saved})
        }
        saved = {name: p for name, p in own.items() if p in self.saved}
        for name, parameter in saved.items():
            tensors |= saved_for_stages(self._optimizer, name, self.saved[parameter])
        self._owners.store(tensors, names)
        # The state of a parameter on the meta device cannot come back before the stages restart.
        for parameter in (each for each in saved.values() if not each.is_meta):
            del self.saved[parameter]
        self.add_hook()

    def _fetch(self, moves: bool) -> None:
        for group in in_groups(self._real().items()):
            self._optimizer.write_back(self._owners.fetch, group)
            if moves:
                self._owners.store({}, [n for x in group for n in self._optimizer.state_names(x)])

    def _is_replaced(self) -> bool:
        """`load_state_dict` gives the optimiser a new `state` object."""
        return self._optimizer.source.state is not self._state

    def _on_access(self) -> None:
        with self._owners.accessing():
            self.pull()
            self._digest = self._current_digest()

    def _real(self) -> dict[str, Tensor]:
        """Leaves out parameters on the meta device, whose state stays on their stages."""
        own = self._own(self._owners.changing)
        return {name: each for name, each in own.items() if not each.is_meta}

    def _own(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {n: t for n, t in tensors.items() if self._whole.member_of(t) is self._optimizer}

    def _tensors_of(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with self.no_access_hooks():
            states = [self._optimizer.state_of(name, each) for name, each in parameters.items()]
        return {name: value for state in states for name, value in state.items()}

    def _current_digest(self) -> bytes:
        tensors = self._tensors_of(self._real())
        return repr([*tensors]).encode() + digest_of(tensors.values())
