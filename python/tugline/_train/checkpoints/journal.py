"""Stages that survive the loss of a node, by replaying every call since the last checkpoint."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tugline._base.errors import CheckpointError, ConfigError, NodeError, with_remark
from tugline._base.native import core
from tugline._storage.shards import SavedTensor
from tugline._train.access_hooks import no_access_hooks
from tugline._train.checkpoints.checkpoint import Refill, explaining_losses
from tugline._train.fingerprint import MAX_COMPARED_ELEMENTS, Fingerprint
from tugline._train.kept_batches import KeptBatches
from tugline._train.restoring import restore

Result = TypeVar("Result")

_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Mark:
    """A position in the journal, with the state that a checkpoint taken there does not hold."""

    calls: int
    steps_done: int
    seed: int
    optimizer: dict[str, Any] | None
    dropped: tuple[int, ...] = ()


class _Manager(Protocol):
    def wait(self) -> None: ...
    def save_now(self) -> None: ...


class JournaledStages(core.Pipeline):
    """The journal holds calls to the stages, not steps of the model. A replay therefore runs the
    programs of that time and no Python, however the model and the loss have changed since.
    """

    def __init__(self, options: dict[str, Any], job: dict[str, Any], restarts: int) -> None:
        super().__init__(options, job | {"restarts": restarts > 0})
        self.manager: _Manager
        # If it is set, the job goes on without nodes that are not replaced. It is given the number
        # of ranks that are left, changes `options` in place, and describes the new layout.
        self.plan_again: Callable[[int], str] | None = None
        self._options = options
        self._has_programs = False
        self.writers: list[threading.Thread] = []
        self.latest_nodes = self.nodes()
        self._restarts_left = restarts
        self._last_remark = f"all {restarts} restarts are used up"
        self._failure: NodeError | None = None
        self._steps_at_failure = 0
        self._optimizer: dict[str, Any] | None = None
        self._changing: set[str] = set()
        self._writers: set[int] = set()
        # A replay may need a program that the caller has dropped.
        self._dropped: list[int] = []
        self._droppable: list[int] = []
        self._calls: list[Callable[[], object]] = []
        self._stored: set[str] = set()
        # A large tensor is borrowed, not copied, the first time that it is stored.
        self._borrowed: dict[str, tuple[int, Fingerprint]] = {}
        # For borrowed tensors that steps change, this has the call's list of tensors and the index.
        self._first_values: dict[str, tuple[int, list[Tensor], int]] = {}
        self._base = Mark(0, 0, self.seed, None)
        self._refill: Refill | None = None

    @property
    def steps_done(self) -> int:
        """An interrupted or abandoned replay does not lower the count."""
        return super().steps_done if self._failure is None else self._steps_at_failure

    def mark(self) -> Mark:
        calls = self._base.calls + len(self._calls)
        return Mark(calls, self.steps_done, self.seed, self._optimizer, tuple(self._dropped))

    def rebase(self, mark: Mark, refill: Refill | None) -> None:
        """Forgets the calls before `mark`. `refill` can restore the state at that point."""
        del self._calls[: mark.calls - self._base.calls]
        self._borrowed = {n: each for n, each in self._borrowed.items() if each[0] >= mark.calls}
        self._first_values = {n: x for n, x in self._first_values.items() if x[0] >= mark.calls}
        self._droppable += [program for program in mark.dropped if program in self._dropped]
        self._dropped = [program for program in self._dropped if program not in mark.dropped]
        self._base, self._refill = mark, refill

    def forget_all(self) -> None:
        """Empties the journal, because all state is about to be stored again."""
        self.rebase(self.mark(), None)
        self._stored.clear()

    def add_program(self, program: dict[str, Any], /) -> core.Planned:
        planned = self._attempt(partial(super().add_program, program))
        self._has_programs = True
        self._changing.update(planned.changing)
        if planned.changing:
            self._writers.add(planned.id)
        return planned

    def drop_program(self, program_id: int, /) -> None:
        self._dropped.append(program_id)

    def set_optimizer(self, optimizer: dict[str, Any], /) -> None:
        self._record(partial(super().set_optimizer, optimizer))
        self._optimizer = optimizer

    def resume(self, steps_done: int, seed: int, /) -> None:
        self._record(partial(super().resume, steps_done, seed))
        self._base = replace(self._base, steps_done=steps_done)

    def load(self, load: dict[str, Any], /, skips_rank_0: bool = False) -> None:
        self._record(partial(super().load, load, skips_rank_0))

    def restore(self, tensors: Mapping[str, SavedTensor]) -> None:
        self._record(partial(restore, self, tensors))
        self._stored.update(tensors)

    def retrying(self, call: Callable[[], Result]) -> Result:
        """For a call that changes no state, and that only sends requests to the ranks."""

        def attempt() -> Result:
            with explaining_losses(self):
                return call()

        return self._attempt(attempt)

    def forget(self, names: list[str], /) -> None:
        self._record(partial(super().forget, names))

    def store(self, names: list[str], tensors: list[Tensor], /) -> None:
        if any(name in self._borrowed for name in names):
            self.manager.save_now()
        kept: list[Tensor] = []
        borrowed = {}
        for name, tensor in zip(names, tensors, strict=True):
            is_borrowed = name not in self._stored and tensor.numel() > MAX_COMPARED_ELEMENTS
            kept.append(tensor if is_borrowed else _copy(tensor))
            if is_borrowed and name not in self._changing:
                borrowed[name] = self.mark().calls, Fingerprint.of(tensor)
            elif is_borrowed:
                self._first_values[name] = self.mark().calls, kept, len(kept) - 1
        self._record(partial(super().store, names, kept))
        self._stored.update(names)
        self._borrowed |= borrowed

    def stop_borrowing(self, names: list[str]) -> None:
        for name in self._first_values.keys() & names:
            _, kept, index = self._first_values.pop(name)
            kept[index] = _copy(kept[index])

    def lay_out(self, options: dict[str, Any], /, keeps_programs: bool = False) -> None:
        if self._has_programs:
            self.manager.wait()
            self.forget_all()
            self._droppable.clear()
        self._attempt(partial(super().lay_out, options, keeps_programs))
        self.latest_nodes = self.nodes()

    def fetch(self, names: list[str], /, replica: int = 0) -> list[Tensor | None]:
        return self._attempt(partial(super().fetch, names, replica))

    def take_snapshot(self, names: list[str], /) -> None:
        self._attempt(partial(super().take_snapshot, names))

    def step(
        self,
        micro_batches: list[tuple[int, int, int]],
        batches: list[list[Tensor]],
        hyperparameters: list[Tensor],
        kind: core.StepKind,
        /,
    ) -> core.StepResult:
        while self._droppable:
            self._attempt(partial(super().drop_program, self._droppable.pop()))
        step, before = super().step, self.steps_done
        load = batches.load if isinstance(batches, KeptBatches) else None
        copies = [] if load else [[_copy(tensor) for tensor in batch] for batch in batches]

        def again() -> core.StepResult:
            # Ops may write to a batch.
            fresh = load() if load else [[*map(_copy, batch)] for batch in copies]
            return step(micro_batches, fresh, hyperparameters, kind)

        attempts = iter([partial(step, micro_batches, batches, hyperparameters, kind)])
        try:
            result = self._attempt(lambda: next(attempts, again)())
        finally:
            # Ctrl-C may come after the commit.
            if self.steps_done > before:
                self._calls.append(again)
        programs = (program for program, _, _ in micro_batches)
        if kind == core.StepKind.EVALUATE and not self._writers.isdisjoint(programs):
            self._calls.append(again)
        return result

    def wait_for_writers(self) -> None:
        for thread in self.writers:
            thread.join()

    def close(self) -> None:
        # A checkpoint that is being written still reads from the nodes.
        self.wait_for_writers()
        super().close()

    def _record(self, call: Callable[[], object]) -> None:
        self._attempt(call)
        self._calls.append(call)

    def _attempt(self, call: Callable[[], Result]) -> Result:
        while True:
            try:
                if self._failure is not None:
                    self._recover(self._failure)
                return call()
            except _GivenUpError as given_up:
                raise given_up.error from None
            except NodeError as failure:
                self._steps_at_failure, self._failure = self.steps_done, failure

    def _recover(self, failure: NodeError) -> None:
        """Restarts and replays. If this is interrupted, the next call starts it again."""
        self.manager.wait()
        if self._restarts_left == 0:
            raise _GivenUpError(failure, self._last_remark)
        for name, (_, synced) in self._borrowed.items():
            if not synced.matches(synced.tensor):
                raise _GivenUpError(failure, f"no replay is possible, because {name} has changed")
        self._restarts_left -= 1
        message = with_remark(failure, f"restarting from step {self._base.steps_done}")
        logging.getLogger("tugline").warning("tugline: %s", message)
        self.restart(self._restarts_left > 0, self.plan_again is not None)
        if len(self.nodes()) < len(self.latest_nodes):
            self._shrink(failure)
        self.latest_nodes = self.nodes()
        super().resume(self._base.steps_done, self._base.seed)
        if self._base.optimizer is not None:
            super().set_optimizer(self._base.optimizer)
        if self._refill is not None:
            try:
                self._refill(self)
            except CheckpointError as error:
                raise _GivenUpError(failure, f"no replay is possible, because {error}") from None
        for call in self._calls:
            call()
        self._failure = None

    def _shrink(self, failure: NodeError) -> None:
        assert self.plan_again is not None
        left = len(self.nodes())
        remark = f"only {left} of {len(self.latest_nodes)} ranks came back"
        try:
            layout = self.plan_again(left)
        except ConfigError as error:
            self._restarts_left = 0
            self._last_remark = f"{remark}, and {error}"
            super().close()
            raise _GivenUpError(failure, self._last_remark) from None
        logging.getLogger("tugline").warning("tugline: %s; going on with %s", remark, layout)
        super().lay_out(self._options, keeps_programs=True)


class _GivenUpError(Exception):
    def __init__(self, failure: NodeError, reason: str) -> None:
        self.error = with_remark(failure, reason)


def _copy(tensor: Tensor) -> Tensor:
    """Copies to the host, keeping the strides and cache-line offset, which choose kernels."""
    with no_access_hooks():
        tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor.to("cpu", copy=True)
    reach = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    lead = tensor.data_ptr() % _CACHE_LINE_BYTES // tensor.itemsize
    memory = tensor.new_empty(lead + reach, device="cpu")
    memory[lead:] = tensor.as_strided([reach], [1])
    return memory.as_strided(tensor.shape, tensor.stride(), lead)
