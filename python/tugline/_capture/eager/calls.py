"""Captures one call of a function that runs as Python: an op for each segment, and its gradient.

A trial run on the example's values shows what each segment takes and gives.
"""

import contextvars
import functools
import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor, nn

from tugline._base.errors import NeedsPythonError
from tugline._base.torch_private import (
    DisableTorchFunction,
    FakeTensor,
    leaf_of,
    tree_leaves,
    version_of,
)
from tugline._capture import callback, patches
from tugline._capture.blocks import Message, list_of
from tugline._capture.eager import objects
from tugline._capture.eager.carried import Hidden
from tugline._capture.eager.exchange import Exchange
from tugline._capture.eager.messages import MessagePickler
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.eager.segments import Backward, Modes, Operand, Outcome, Output, Run, Segment
from tugline._capture.eager.sites import Call, Remedy, Site, Sites
from tugline._capture.eager.watching import Observations
from tugline._capture.python_calls import callback_device
from tugline._capture.recorder import Recorder
from tugline._capture.stacks import Frame, called_from

_CONSTANT = (bool, str, type(None), torch.dtype)
_PLAIN = (*_CONSTANT, int, float)


class RemediableError(NeedsPythonError):
    def __init__(self, reason: str, place: str, remedy: Remedy) -> None:
        super().__init__(reason, place)
        self.remedy = remedy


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


@dataclass
class _Trial:
    outcome: Outcome
    # For each output, the positions of the tensors that its gradient reaches.
    reaches: list[set[int]]
    flops: int
    seconds: float


class EagerCall:
    def __init__(self, ledger: Ledger, site: Site) -> None:
        self._ledger, self._recorder, self._site = ledger, ledger.recorder, site
        self._call = Call(site, self._recorder.stack(), lasting=ledger.lasting)
        self._modes = Modes.now(callback_device(self._recorder))
        self._exchange = Exchange(
            functools.partial(MessagePickler, names=ledger.names, device=self._modes.device)
        )
        self._messages: list[bytes] = []
        self._outcomes: list[Outcome] = []
        self._operands: dict[int, Operand] = {}
        self._given: set[int] = set()
        self._seed: Tensor | None = None
        self._carried = ledger.carried
        self._slots: list[tuple[int, int, str, bool]] = []
        # The lines on which a module has got arguments that this function computed.
        self._computing: set[str] = set()
        self._in_compiled_modules: set[int] = set()

    def record(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        with DisableTorchFunction():
            self._send((function, args, kwargs))
            self._slots = self._slots_in_reach()
            arguments = set(map(id, tree_leaves((args, kwargs))))
            self._given = {i for i in self._operands if id(self._operand(i)) in arguments}
            value, place = self._segment()
        while place is not None:
            result = self._trace(place, *value)
            with DisableTorchFunction():
                self._send(result)
                value, place = self._segment()
        return value

    def _operand(self, index: int) -> Any:
        return self._exchange.operands[index]

    def _send(self, value: object) -> None:
        exchange = self._exchange
        known, shared = len(exchange.operands), len(exchange.objects)
        with patches.suspended():
            self._messages.append(exchange.dumps(value, exchange.changes()))
        self._operands |= {
            index: self._describe(operand)
            for index, operand in enumerate(exchange.operands[known:], known)
        }
        self._call.shared |= {
            index: each
            for index, each in enumerate(exchange.objects[shared:], shared)
            if len(self._messages) == 1
        }

    def _describe(self, operand: Any) -> Operand:
        if not isinstance(operand, Tensor):
            return Operand(torch.int64, is_number=True)
        is_state = not isinstance(operand, FakeTensor)
        is_on_gpu = self._recorder.target.place(operand.device).type == self._modes.device == "cuda"
        return Operand(
            operand.dtype,
            tuple(operand.shape) if is_state else (1,) * operand.dim(),
            is_on_host=not is_on_gpu,
            is_state=is_state,
            is_parameter=is_state and (operand.requires_grad or isinstance(operand, nn.Parameter)),
            requires_grad=operand.requires_grad,
            attributes={k: v for k, v in vars(operand).items() if is_state and type(v) in _PLAIN},
        )

    def _segment(self) -> tuple[Any, str | None]:
        """Records the next segment. Returns its result, or the call at its end with that line."""
        segment, inputs, trial = self._try_out()
        outcome = trial.outcome
        if outcome.place is None:
            self._check_result(outcome)
        elif outcome.outputs and outcome.place in self._computing:
            # Each segment of such a loop would repeat all earlier ones.
            raise self._failure(Miss(Kind.CALL, outcome.place))
        elif outcome.outputs:
            self._computing.add(outcome.place)
        self._outcomes.append(Outcome(outcome.message, outcome.place))
        # Later segments check all that came before, so one that computes nothing needs no op.
        is_needed = outcome.outputs or outcome.place is None
        results = iter(self._append(segment, inputs, trial) if is_needed else ())
        value = self._exchange.loads(outcome.message, lambda _: next(results))
        if outcome.place is None:
            self._take_effects(segment, results)
        return value, outcome.place

    def _try_out(self) -> tuple[Segment, list[Tensor], _Trial]:
        while True:
            segment, inputs = self._next_segment()
            run = functools.partial(_trial, segment, contextvars.copy_context())
            found = self._recorder.examples.run(run, [*map(self._recorder.table.fake_of, inputs)])
            if isinstance(found, _Trial):
                return segment, inputs, found
            if not isinstance(found, Miss):
                raise self._blaming_compiled_modules(found)
            if found.kind is Kind.OPERAND and found.detail not in segment.given:
                self._given |= self._with_neighbours(found.detail)
                continue
            # No earlier op of the capture depends on these, so it need not start over.
            if not (found.kind in (Kind.WRITES, Kind.DRAWS) and self._site.learn(found)):
                raise self._failure(found)

    def _next_segment(self) -> tuple[Segment, list[Tensor]]:
        site, operands = self._site, self._operands
        for index in site.needed & operands.keys():
            self._given |= self._with_neighbours(index)
        self._given |= {i for i, each in operands.items() if each.is_number or site.needs_all}
        written = sorted(i for i in site.written & operands.keys() if not operands[i].is_number)
        given = sorted(self._given.union(written))
        inputs = [self._as_tensor(self._operand(index)) for index in given]
        if site.draws:
            if self._seed is None:
                self._seed = torch.randint(1 << 62, (), device="cpu")
            inputs.append(self._seed)
        if site.is_stateful:
            inputs.append(self._carried)
        segment = Segment(
            self._ledger.sites.new_token(),
            self._modes,
            [*self._messages],
            [*self._outcomes],
            dict(operands),
            given,
            written,
            dict(self._ledger.sites.python_lines),
            site.compiles_modules,
            site.draws,
            self._slots if site.is_stateful else None,
            is_outermost=not self._call.stack,
        )
        return segment, inputs

    def _as_tensor(self, operand: Any) -> Tensor:
        if isinstance(operand, SymInt | SymFloat):
            dtype = torch.int64 if isinstance(operand, SymInt) else torch.float64
            return torch.scalar_tensor(operand, dtype=dtype, device="cpu")  # type: ignore[arg-type]
        assert isinstance(operand, Tensor)
        return operand

    def _with_neighbours(self, index: int) -> set[int]:
        """Other data will use the other experts or layers of a list, so they are given too."""
        wanted, found = self._operand(index), set()
        modules = (each for each in self._exchange.objects if isinstance(each, nn.Module))
        for module in modules if self._operands[index].is_state else ():
            is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
            own = {*map(id, (*module.parameters(is_list), *module.buffers(is_list)))}
            found |= own if id(wanted) in own else set()
        found -= self._in_compiled_modules
        return {index} | {i for i in self._operands if id(self._operand(i)) in found}

    def _slots_in_reach(self) -> list[tuple[int, int, str, bool]]:
        carried, found = self._ledger.sites.carried, []
        names = {slot.name for slot in carried.slots}
        for index, owner in self._call.shared.items() if names else ():
            is_function = isinstance(owner, FunctionType)
            if not is_function and type(getattr(owner, "__dict__", None)) is not dict:
                continue
            for name in names & objects.variables_of(owner).keys() if is_function else names:
                if (at := carried.index_of(objects.namespace_of(owner, name), name)) is not None:
                    # Compiled code may have assigned to it in this pass.
                    value = carried.slots[at].value
                    is_set = isinstance(value, Hidden) or value is carried.placeholders[at]
                    found.append((at, index, name, is_set))
        return found

    def _check_result(self, outcome: Outcome) -> None:
        """Fails now for what would surely differ in the next step."""
        varying = [
            [index, name]
            for index, changed in outcome.changes.items()
            for name, value in changed.items()
            if not isinstance(value, _CONSTANT)
            and (self._site.keeps_tensors or not _has_tensors(value))
        ]
        if varying and self._ledger.sites.carry(varying, self._call):
            raise self._failure(Miss(Kind.RESULT, varying), lambda: True)
        if outcome.has_values and self._call.stack:
            raise self._failure(Miss(Kind.RESULT, []))

    def _append(self, segment: Segment, inputs: list[Tensor], trial: _Trial) -> Sequence[Tensor]:
        values, site = trial.outcome.outputs, self._site
        may_all = site.may_differentiate_all and self._modes.has_gradients
        may_all &= any(each.requires_grad for each in inputs)
        segment.expected = [*self._outcomes]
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
            operand = self._operand(index)
            sizes = enumerate(operand.shape) if isinstance(operand, Tensor) else [(None, operand)]
            for dim, own in sizes:
                if isinstance(own, SymInt) and table.on_example(own) == size:
                    return position, dim
        return size

    def forward(self, ctx: Any, recorded: RecordedSegment, trial: _Trial) -> tuple[Tensor, ...]:
        recorder, segment, values = self._recorder, recorded.segment, trial.outcome.outputs

        def size(each: Any) -> Any:
            if isinstance(each, int):
                return each
            operand = self._operand(segment.given[each[0]])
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
        op = self._append_op(segment, recorded.inputs, results + handle, recorded.flops)
        self._ledger.segments[id(op)] = recorded
        ctx.backward_of = functools.partial(self._backward, recorded, trial.reaches, handle)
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
            segment.token, self._modes.device, [*incoming], required, optional, orders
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
        self, body: Segment | Backward, inputs: list[Tensor], results: list[Tensor], flops: int
    ) -> Message:
        table = self._recorder.table
        unused, signature = table.constant(b"\0"), table.constant(pickle.dumps(body))
        op = {
            "type": callback.OP_TYPE if self._modes.device == "cpu" else callback.GPU_OP_TYPE,
            "arguments": [unused, unused, signature, list_of(map(table.variable, inputs))],
            "writes": [],
            "results": [{"list": {"items": [table.result(each) for each in results]}}],
            "flops": flops,
        }
        self._recorder.append(op)
        return op

    def _take_effects(self, segment: Segment, results: Iterator[Tensor]) -> None:
        for index in segment.written:
            operand, new = self._operand(index), next(results)
            with torch.set_grad_enabled(new.requires_grad and not segment.operands[index].is_state):
                operand.copy_(new)
        if segment.slots is not None:
            self._ledger.carried = next(results)
            carried = self._ledger.sites.carried
            for at, _, name, _ in segment.slots:
                placeholder = carried.placeholders[at]
                is_hidden = isinstance(placeholder, Hidden)
                carried.slots[at].put(placeholder if is_hidden else Hidden(name, placeholder))

    def _trace(self, place: str, module: nn.Module, args: Any, kwargs: Any, modes: Modes) -> Any:
        """Traces a module that the function calls."""
        self._call.has_compiled_modules = True
        self._in_compiled_modules |= {*map(id, (*module.parameters(), *module.buffers()))}
        held = [each for each in self._exchange.operands if isinstance(each, FakeTensor)]
        versions = [*map(version_of, held)]
        with modes.entered():
            frame = Frame(self._site.code, place, is_calling_a_module=True)
            result = called_from(frame, lambda: module(*args, **kwargs))
        # A later segment must be able to start as the first did.
        is_overtaken = self._site.is_stateful and self._ledger.carried is not self._carried
        if is_overtaken or versions != [*map(version_of, held)]:
            raise self._failure(Miss(Kind.CALL, place))
        return result

    def _failure(self, miss: Miss, remedy: Remedy | None = None) -> RemediableError:
        site, sites, call = self._site, self._ledger.sites, self._call
        remedy = remedy or (lambda: sites.learn(miss, call))
        return RemediableError(site.obstacle(miss), site.place, remedy)

    def _blaming_compiled_modules(self, error: Exception) -> Exception:
        """The code may need the modules' own autograd graphs. Otherwise it is the user's error."""
        site, may_help = self._site, self._call.has_compiled_modules

        def remedy() -> bool:
            site.compiles_modules = site.compiles_modules and not may_help
            return may_help

        vars(error)[REMEDY] = remedy
        return error


# The attribute that holds the remedy of an exception from the user's code.
REMEDY = "_tugline_remedy"


class _SegmentFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: EagerCall, recorded: RecordedSegment, trial: _Trial, *_: Any
    ) -> Any:
        return call.forward(ctx, recorded, trial)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        with DisableTorchFunction():
            return None, None, None, *ctx.backward_of(gradients)


def _trial(segment: Segment, context: contextvars.Context, values: list[Tensor]) -> Any:
    """Returns any failure, since `Examples.run` would try again on other values."""
    observations, before = Observations(), _lengths([*context.values()])
    # Only a copy shows a parameter's changes, and keeps them from the next trial.
    run = Run(segment, [value.clone() for value in values])
    try:
        start = time.perf_counter()
        with observations.watching():
            outcome = context.run(run.finish)
        seconds = time.perf_counter() - start
        if unforeseen := [i for i in run.differing_from(values) if i not in segment.written]:
            is_last = outcome.place is None
            return Miss(Kind.WRITES, unforeseen) if is_last else Miss(Kind.CALL, outcome.place)
    except (Exception, Miss) as failure:
        return failure
    # A hook may collect tensors in a context variable, which a rank would not have.
    if _lengths([*context.values()]) != before or not all(map(_is_dense, outcome.outputs)):
        return Miss(Kind.RESULT, []) if outcome.place is None else Miss(Kind.CALL, outcome.place)
    positions = {id(leaf): position for position, leaf in run.leaves.items()}
    reaches = [{positions[x] for x in _leaves_of(y) if x in positions} for y in outcome.outputs]
    outcome.outputs = [each.detach().requires_grad_(each.requires_grad) for each in outcome.outputs]
    return _Trial(outcome, reaches, observations.flops, seconds)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _lengths(value: object, levels: int = 3) -> object:
    items = [*value.values()] if isinstance(value, dict) else value
    is_container = levels and isinstance(items, list | set)
    return [_lengths(each, levels - 1) for each in items] if is_container else None  # type: ignore[attr-defined]


def _leaves_of(output: Tensor) -> set[int]:
    """Returns the ids of the tensors into which the output's gradient would flow."""
    seen, waiting = set[Any](), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {id(output), *(id(leaf) for leaf in map(leaf_of, seen) if leaf is not None)}


def _has_tensors(value: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _order(strides: Sequence[int]) -> tuple[int, ...]:
    """An expanded tensor has no order of its own, and becomes row-major."""
    dims = range(len(strides))
    return tuple(dims if 0 in strides else sorted(dims, key=lambda dim: -strides[dim]))
