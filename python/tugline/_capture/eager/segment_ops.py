"""Records the op of a segment, and when autograd asks for it, the op of its gradient."""

import functools
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import SymInt, Tensor

from tugline._base.errors import NeedsPythonError
from tugline._base.torch_private import (
    DisableTorchFunction,
)
from tugline._capture import callback
from tugline._capture.blocks import Message, list_of
from tugline._capture.eager.kernels import Backward, Forward
from tugline._capture.eager.segments import Outcome, Output, Segment
from tugline._capture.eager.sites import Call, Sites
from tugline._capture.eager.trials import Trial
from tugline._capture.python_calls import callback_device
from tugline._capture.recorder import Recorder


@dataclass
class RecordedSegment:
    segment: Segment
    call: Call
    inputs: list[Tensor]
    flops: int
    seconds: float


@dataclass
class Ledger:
    """What the calls of one capture have recorded."""

    recorder: Recorder
    sites: Sites
    # The objects that outlast the pass.
    lasting: list[Any]
    # The attributes that their code reads.
    names: set[str]
    # This tensor has the latest values of the carried variables.
    carried: Tensor
    # The key is the id of the segment's op.
    segments: dict[int, RecordedSegment] = field(default_factory=dict)
    # Each parameter whose gradient may be absent, with the variable that tells.
    presences: list[tuple[Tensor, int]] = field(default_factory=list)
    # Each records the gradient of a segment.
    backwards: list[Callable[..., Any]] = field(default_factory=list)


class SegmentOps:
    """It serves the segments of one call."""

    def __init__(self, ledger: Ledger, call: Call, operands: list[Any]) -> None:
        self._ledger, self._recorder = ledger, ledger.recorder
        self._call, self._site, self._operands = call, call.site, operands

    def append(
        self, segment: Segment, inputs: list[Tensor], trial: Trial, outcomes: list[Outcome]
    ) -> Sequence[Tensor]:
        values, site = trial.outcome.outputs, self._site
        may_all = site.may_differentiate_all and segment.modes.has_gradients
        may_all &= any(each.requires_grad for each in inputs)
        segment.expected = [*outcomes]
        segment.outputs = [
            Output(
                value.dtype,
                tuple(self._dynamic(size, segment, inputs) for size in value.shape),
                _order(value.stride()),
                value.requires_grad or (may_all and value.is_floating_point()),
            )
            for value in values
        ]
        recorded = RecordedSegment(segment, self._call, inputs, trial.flops, trial.seconds)
        results: Sequence[Tensor] = _SegmentFunction.apply(self, recorded, trial, *inputs)
        return results

    def _dynamic(self, size: int, segment: Segment, inputs: list[Tensor]) -> Any:
        """Guesses that a size follows a dynamic one that it equals. Each run checks the guess."""
        table = self._recorder.table
        for position, index in enumerate(segment.given if table.sizes and size > 1 else ()):
            operand = self._operands[index]
            sizes = enumerate(operand.shape) if isinstance(operand, Tensor) else [(None, operand)]
            for dim, own in sizes:
                if isinstance(own, SymInt) and table.on_example(own) == size:
                    return position, dim
        return size

    def forward(self, ctx: Any, recorded: RecordedSegment, trial: Trial) -> tuple[Tensor, ...]:
        recorder, segment, values = self._recorder, recorded.segment, trial.outcome.outputs

        def size(each: Any) -> Any:
            if isinstance(each, int):
                return each
            operand = self._operands[segment.given[each[0]]]
            return operand if each[1] is None else operand.shape[each[1]]

        results = [
            self._fake([*map(size, output.sizes)], output.order, output.dtype, value.device)
            for output, value in zip(segment.outputs, values, strict=True)
        ]
        recorder.examples.know(results, values)
        pairs = list(zip(results, segment.outputs, strict=True))
        ctx.mark_non_differentiable(*(each for each, output in pairs if not output.requires_grad))
        ctx.set_materialize_grads(False)
        has_handle = any(output.requires_grad for output in segment.outputs)
        handle = [self._fake([], (), torch.uint8, torch.device("cpu"))] * has_handle
        for index in segment.given:
            if segment.operands[index].is_parameter:
                recorder.note_use_of(self._operands[index])
        op = self._append_op(Forward(segment), recorded.inputs, results + handle, recorded.flops)
        self._ledger.segments[id(op)] = recorded
        # Python cannot collect a cycle through autograd's graph, so only the ledger owns this.
        self._ledger.backwards.append(
            functools.partial(self._backward, recorded, trial.reaches, handle)
        )
        ctx.backward_of = weakref.proxy(self._ledger.backwards[-1])
        return tuple(results)

    def _backward(
        self,
        recorded: RecordedSegment,
        reaches: list[set[int]],
        handle: list[Tensor],
        gradients: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        segment, inputs, site = recorded.segment, recorded.inputs, self._site
        incoming = {index: each for index, each in enumerate(gradients) if each is not None}
        if not incoming:
            return [None] * len(inputs)
        if torch.is_grad_enabled():
            raise NeedsPythonError(f"it takes a second derivative of {site.code.co_qualname}")
        reached = set().union(*(reaches[index] for index in incoming))
        # A segment repeats the earlier ones, whose parameters get their gradients there.
        may_all = site.may_differentiate_all or len(segment.messages) == 1
        optional = [
            position
            for position, index in enumerate(segment.given)
            if segment.operands[index].is_parameter and segment.operands[index].requires_grad
            if may_all or position in reached or not self._is_repeated(index, segment)
        ]
        required = sorted(reached - set(optional))
        likes = [self._recorder.table.fake_of(inputs[at]) for at in (*required, *optional)]
        on_example = self._recorder.table.on_example
        orders = [_order(on_example([*like.stride()])) for like in likes]
        results = [
            self._fake(like.shape, order, like.dtype, like.device)
            for like, order in zip(likes, orders, strict=True)
        ]
        flags = [self._fake([], (), torch.float32, self._recorder.target.device) for _ in optional]
        backward = Backward(
            segment.token, segment.modes.device, [*incoming], required, optional, orders
        )
        self._append_op(
            backward, [*handle, *incoming.values()], results + flags, 2 * recorded.flops
        )
        for position, flag in zip(optional, flags, strict=True):
            self._ledger.presences.append((inputs[position], self._recorder.table.variable(flag)))
        found = dict(zip((*required, *optional), results, strict=True))
        return [found.get(position) for position in range(len(inputs))]

    def _is_repeated(self, index: int, segment: Segment) -> bool:
        earlier = (
            each.segment for each in self._ledger.segments.values() if each.call is self._call
        )
        return any(index in x.given for x in earlier if len(x.messages) < len(segment.messages))

    def _fake(
        self, sizes: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        strides, stride = [0] * len(sizes), 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * torch.sym_max(sizes[dim], 1)
        with self._recorder.unrecorded(), DisableTorchFunction():
            place = self._recorder.target.place(device)
            return torch.empty_strided(sizes, strides, dtype=dtype, device=place)

    def _append_op(
        self, body: Forward | Backward, inputs: list[Tensor], results: list[Tensor], flops: int
    ) -> Message:
        table = self._recorder.table
        unused, signature = table.constant(b"\0"), table.constant(pickle.dumps(body))
        op = {
            "type": callback.OP_TYPE
            if callback_device(self._recorder) == "cpu"
            else callback.GPU_OP_TYPE,
            "arguments": [unused, unused, signature, list_of(map(table.variable, inputs))],
            "writes": [],
            "results": [{"list": {"items": [table.result(each) for each in results]}}],
            "flops": flops,
        }
        self._recorder.append(op)
        if op["role"] == "FORWARD":
            op["source"] = self._site.place
            self._recorder.stacks.setdefault(self._site.place, self._call.stack)
        return op


class _SegmentFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: SegmentOps, recorded: RecordedSegment, trial: Trial, *_: Any) -> Any:
        return ops.forward(ctx, recorded, trial)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        with DisableTorchFunction():
            return None, None, None, *ctx.backward_of(gradients)


def _order(strides: Sequence[int]) -> tuple[int, ...]:
    """An expanded tensor has no order of its own, and becomes row-major."""
    dims = range(len(strides))
    return tuple(dims if 0 in strides else sorted(dims, key=lambda dim: -strides[dim]))
