"""Captures the calls of SparseEmbeddings, so that no stage needs to reach a table.

A call's pooled rows become one more feed of the program, and their gradient one more fetch. The
ops that lead from the batch to the keys become a small program, which the caller runs first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import UnsupportedError
from tugline._base.native import core
from tugline._capture import blocks, custom_ops
from tugline._capture.blocks import Message
from tugline._capture.recorder import Recorder


@dataclass
class _Call:
    # This is a SparseTable, which a higher layer defines. Capture reads only its width.
    table: Any
    pooling: str
    trains: bool
    # The variables of its keys, offsets and clicks.
    inputs: list[int | None]
    feed: int
    place: str
    has_gradient: bool = False


@dataclass
class Lookups:
    """The calls in one program. Their feeds and their fetches follow the others."""

    calls: list[_Call]
    _keys: core.Program
    _feeds: list[str]
    _outputs: list[str]
    _state: dict[str, Tensor]

    def arguments(
        self, micro_batch: list[Tensor], value_of: Callable[[str, Tensor], Tensor]
    ) -> list[list[Any]]:
        """Computes the keys, offsets and clicks of each call. The last two may be None."""
        feed = dict(zip(self._feeds, micro_batch, strict=False))
        feed |= {name: value_of(name, tensor) for name, tensor in self._state.items()}
        values = iter(self._keys.run(core.Scope(None), feed, self._outputs, None))
        return [[None if i is None else next(values) for i in call.inputs] for call in self.calls]


class LookupRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: list[_Call] = []
        self._fakes: list[Tensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def feeds(self) -> list[int]:
        return [call.feed for call in self._calls]

    def inputs(self) -> dict[int, list[int | None]]:
        """Maps each lookup's feed to the variables of its keys, offsets and clicks."""
        return {call.feed: call.inputs for call in self._calls}

    def record(self, table: Any, pooling: str, trains: bool, *given: Tensor | None) -> Tensor:
        recorder = self._recorder
        if not recorder.is_unconditional():
            raise UnsupportedError(
                "it calls a SparseEmbedding inside torch.cond or a gradient of its own; call it "
                "before, and pass its result in"
            )
        keys, offsets, _ = given
        assert keys is not None
        bags = (keys if offsets is None else offsets).shape[0]
        if not isinstance(bags, int):
            raise UnsupportedError("the number of a SparseEmbedding's bags depends on the data")
        # The inputs are copied, because later ops may change them in place.
        inputs = [None if t is None else recorder.table.variable(t.detach().clone()) for t in given]
        with recorder.unrecorded():
            feed = torch.empty(bags, table.width, dtype=torch.float32, device=keys.device)
        index = recorder.table.declare(feed, name=f"lookup {len(self._calls)}", kind="FEED")
        self._calls.append(_Call(table, pooling, trains, inputs, index, recorder.place()))
        self._fakes.append(feed.requires_grad_(trains))
        return feed.clone()

    def gradients(self) -> list[Tensor]:
        """Returns the gradients of the lookups that the backward pass reached."""
        for call, feed in zip(self._calls, self._fakes, strict=True):
            call.has_gradient = feed.grad is not None
        return [feed.grad for feed in self._fakes if feed.grad is not None]

    def finish(self, batch_feeds: list[int]) -> Lookups | None:
        if not self._calls:
            return None
        recorder = self._recorder
        for call in self._calls:
            self._check_keys(call)
        fetches = [index for call in self._calls for index in call.inputs if index is not None]
        ops = blocks.backward_slice(recorder.ops, recorder.variables, fetches)
        outputs = [f"lookup input {number}" for number in range(len(fetches))]
        program = {
            "variables": recorder.variables,
            "ops": ops,
            "feeds": batch_feeds,
            "fetches": fetches,
            "extensions": custom_ops.extensions(ops),
        }
        state = {
            recorder.variables[index]["name"]: recorder.state[index]
            for index in blocks.read_by(ops) & recorder.state.keys()
        }
        feeds = [recorder.variables[index]["name"] for index in batch_feeds]
        return Lookups(
            list(self._calls), core.function_program(program, outputs, {}), feeds, outputs, state
        )

    def _check_keys(self, call: _Call) -> None:
        recorder, inputs = self._recorder, {index for index in call.inputs if index is not None}
        ops = blocks.backward_slice(recorder.ops, recorder.variables, inputs)
        storages = set(map(recorder.table.storage, inputs | blocks.read_by(ops)))
        if obstacle := self._obstacle(ops, storages):
            raise UnsupportedError(
                "a pipeline pulls a SparseEmbedding's rows before the step, so its keys must "
                f"follow from the batch, and these depend on {obstacle}",
                call.place,
            )

    def _obstacle(self, ops: list[Message], storages: set[int]) -> str:
        recorder = self._recorder
        if storages & set(self.feeds()):
            return "the rows of a SparseEmbedding"
        if any(map(blocks.draws_random_numbers, ops)):
            return "random numbers, or a Python callback"
        written = {recorder.table.storage(index) for op in recorder.ops for index in op["writes"]}
        for index in storages & written & recorder.state.keys():
            return f"{recorder.variables[index]['name']}, which the step changes"
        return ""


_active: ContextVar[LookupRecorder | None] = ContextVar("lookups", default=None)


def record_lookup(table: Any, pooling: str, trains: bool, *given: Tensor | None) -> Tensor:
    """Returns a fake tensor for the pooled rows. `given` are the keys, offsets and clicks."""
    if (active := _active.get()) is None:
        raise UnsupportedError(
            "a SparseEmbedding works in a plain loop and in a Pipeline's forward pass, and not in "
            "a program of its own or under torch.utils.checkpoint"
        )
    return active.record(table, pooling, trains, *given)
