"""Keeps the caller's `optimizer.state` in sync with the stages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

from torch import Tensor

from tugline._graphs.optimizer import OptimizerAdapter, StageOptimizer
from tugline._train.access_hooks import HookedState
from tugline._train.fingerprint import digest_of


class Owners(Protocol):
    """The stages, which hold the state."""

    # By name, the tensors that steps change.
    changing: dict[str, Tensor]

    def fetch(self, names: list[str]) -> list[Tensor | None]: ...
    def store(self, tensors: dict[str, Tensor], forgotten: list[str]) -> None: ...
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

    def pull(self) -> None:
        for mirror in self._mirrors:
            mirror.pull()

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

    def pull(self) -> None:
        if self._state is None or self._state.hook is None:
            return
        if not self._is_replaced():
            with self.no_access_hooks():
                self._optimizer.write_back(self._owners.fetch, self._real())
        self._state.hook = None

    def send_if_changed(self) -> None:
        if self._state is None:
            return
        if self._is_replaced():
            self.send(self._owners.changing)
        elif self._state.hook is None and self._digest != self._current_digest():
            self.send(self._real())

    def send(self, parameters: Mapping[str, Tensor]) -> None:
        own = self._own(parameters)
        names = [entry for name in own for entry in self._optimizer.state_names(name)]
        self._owners.store(self._tensors_of(own), names)
        self.add_hook()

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
