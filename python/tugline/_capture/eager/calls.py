"""Captures one call of a function that runs as Python, segment by segment."""

import contextvars
import functools
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor, nn

from tugline._base.errors import NeedsPythonError
from tugline._base.torch_private import (
    DisableTorchFunction,
    FakeTensor,
    tree_leaves,
    version_of,
)
from tugline._capture import patches
from tugline._capture.arrays import FedArray
from tugline._capture.eager import objects
from tugline._capture.eager.carried import Hidden
from tugline._capture.eager.exchange import Exchange
from tugline._capture.eager.messages import MessagePickler
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.eager.segment_ops import Ledger, SegmentOps
from tugline._capture.eager.segments import Modes, Operand, Outcome, Segment
from tugline._capture.eager.sites import Call, Remedy, Site
from tugline._capture.eager.trials import Trial, try_out
from tugline._capture.python_calls import callback_device
from tugline._capture.stacks import Frame, called_from

# The attribute that holds the remedy of an exception from the user's code.
REMEDY = "_tugline_remedy"
_CONSTANT = (bool, str, type(None), torch.dtype)
_PLAIN = (*_CONSTANT, int, float)


class RemediableError(NeedsPythonError):
    def __init__(self, reason: str, place: str, remedy: Remedy) -> None:
        super().__init__(reason, place)
        self.remedy = remedy


class EagerCall:
    def __init__(self, ledger: Ledger, site: Site) -> None:
        self._ledger, self._recorder, self._site = ledger, ledger.recorder, site
        self._call = Call(site, self._recorder.stack(), lasting=ledger.lasting)
        self._modes = Modes.now(callback_device(self._recorder))
        self._exchange = Exchange(
            functools.partial(MessagePickler, names=ledger.names, device=self._modes.device)
        )
        self._ops = SegmentOps(ledger, self._call, self._exchange.operands)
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
            self._call.shared = dict(enumerate(self._exchange.objects))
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
        known = len(exchange.operands)
        with patches.suspended():
            self._messages.append(exchange.dumps(value, exchange.changes()))
        self._operands |= {
            index: self._describe(operand)
            for index, operand in enumerate(exchange.operands[known:], known)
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
        results = iter(
            self._ops.append(segment, inputs, trial, self._outcomes) if is_needed else ()
        )
        value = self._exchange.loads(outcome.message, lambda _: next(results))
        if outcome.place is None:
            self._take_effects(segment, results)
        return value, outcome.place

    def _try_out(self) -> tuple[Segment, list[Tensor], Trial]:
        while True:
            segment, inputs = self._next_segment()
            run = functools.partial(try_out, segment, contextvars.copy_context())
            found = self._recorder.examples.run(run, [*map(self._recorder.table.fake_of, inputs)])
            if isinstance(found, Trial):
                return segment, inputs, found
            if not isinstance(found, Miss):
                raise self._blaming_compiled_modules(found)
            if found.kind is Kind.OPERAND and found.detail not in segment.given:
                self._given |= self._with_neighbours(found.detail)
                continue
            if found.kind is Kind.ARRAY:
                self._read_arrays()
            # No earlier op of the capture depends on these, so it need not start over.
            if not (found.kind in (Kind.WRITES, Kind.DRAWS) and self._site.learn(found)):
                raise self._failure(found)

    def _read_arrays(self) -> None:
        """The next capture then gets them as they are, and depends on their values."""
        for each in self._exchange.objects:
            if type(each) is FedArray and each.for_a_rank() is None:
                with suppress(TypeError):
                    iter(each)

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
            leaves_out_objects=site.leaves_out_objects,
        )
        return segment, inputs

    def _as_tensor(self, operand: Any) -> Tensor:
        if isinstance(operand, SymInt | SymFloat):
            dtype = torch.int64 if isinstance(operand, SymInt) else torch.float64
            return torch.scalar_tensor(operand, dtype=dtype, device="cpu")
        assert isinstance(operand, Tensor)
        return operand

    def _with_neighbours(self, index: int) -> set[int]:
        """Other data will use the other experts or layers of a list, so they are given too."""
        wanted, found = self._operand(index), set()
        modules = (each for each in self._exchange.objects if issubclass(type(each), nn.Module))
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
            is_function = type(owner) is FunctionType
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
        with patches.suspended():
            is_news = bool(varying) and self._ledger.sites.carry(varying, self._call)
        if is_news:
            raise self._failure(Miss(Kind.RESULT, varying), lambda: True)
        self._call.returns_objects = outcome.has_objects
        if outcome.has_values and self._call.stack:
            raise self._failure(Miss(Kind.RESULT, []))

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
        # The trial's thread has ended, and its frames would keep the example's values alive.
        innermost = [*traceback.walk_tb(error.__traceback__)][-1][0]
        for frame, _ in [*traceback.walk_stack(innermost)]:
            frame.clear()
        return error


def _has_tensors(value: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
