"""Keeps the caller's `optimizer.state` and the stages' in step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from torch import Tensor

from tugline._train.optimizer import StageOptimizer
from tugline._train.sent import digest_of
from tugline._train.watching import WatchedState


class Owners(Protocol):
    """The stages, which hold the state."""

    # By name, the tensors that steps change.
    changing: dict[str, Tensor]

    def fetch(self, names: list[str]) -> list[Tensor | None]: ...
    def store(self, tensors: dict[str, Tensor], forgotten: list[str]) -> None: ...
    def looking(self) -> AbstractContextManager[None]: ...


class OptimizerMirror:
    """The first look at the state fetches all of it, and the next call sends it if it changed."""

    def __init__(self, optimizer: StageOptimizer, owners: Owners) -> None:
        self._optimizer, self._owners = optimizer, owners
        self._state: WatchedState | None = None
        # From when the caller looked.
        self._digest: bytes | None = None

    def watch(self) -> None:
        self._state = self._optimizer.watched_state(self._state)
        self._state.listener, self._digest = self._on_look, None

    def stop_watching(self) -> None:
        if self._state is not None:
            self._state.listener = None
            self._optimizer.stop_watching(self._state)
        self._state = None

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        state = WatchedState() if self._state is None else self._state
        listener: Callable[[], None] | None = state.listener
        state.listener = None
        try:
            yield
        finally:
            state.listener = listener

    def pull(self) -> None:
        if self._state is None or self._state.listener is None:
            return
        if self._optimizer.has_state(self._state):
            with self.unnoticed():
                self._optimizer.write_back(self._owners.fetch, self._real())
        self._state.listener = None

    def send_if_changed(self) -> None:
        if self._state is None:
            return
        if not self._optimizer.has_state(self._state):
            self.send(self._owners.changing)
        elif self._state.listener is None and self._digest != self._current_digest():
            self.send(self._real())

    def send(self, parameters: Mapping[str, Tensor]) -> None:
        """What the caller has for those takes the place of the stages'."""
        names = [entry for name in parameters for entry in self._optimizer.state_names(name)]
        self._owners.store(self._tensors_of(parameters), names)
        self.watch()

    def _on_look(self) -> None:
        with self._owners.looking():
            self.pull()
            self._digest = self._current_digest()

    def _real(self) -> dict[str, Tensor]:
        """The state of what is on the meta device stays on its stage."""
        return {name: each for name, each in self._owners.changing.items() if not each.is_meta}

    def _tensors_of(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with self.unnoticed():
            states = [self._optimizer.state_of(name, each) for name, each in parameters.items()]
        return {name: value for state in states for name, value in state.items()}

    def _current_digest(self) -> bytes:
        tensors = self._tensors_of(self._real())
        return repr([*tensors]).encode() + digest_of(tensors.values())
