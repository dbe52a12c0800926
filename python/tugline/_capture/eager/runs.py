"""Runs a segment on real tensors, and notices whatever its capture did not foresee."""

import contextvars
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tugline._base.source import running_line
from tugline._base.torch_private import (
    backward_hooks_of,
    children_of,
    has_saved_tensors_hooks,
    intercept_calls,
    is_in_a_functions_forward,
    tree_leaves,
    tree_map_only,
    version_of,
)
from tugline._capture.dependencies import torch_settings
from tugline._capture.eager import carried, objects
from tugline._capture.eager.exchange import Exchange, PlainPickler
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.eager.objects import Changes
from tugline._capture.eager.segments import Modes, Outcome, Segment
from tugline._capture.eager.withheld import LeftOut
from tugline._capture.python_randomness import GLOBAL, RandomStates, set_state, state_of
from tugline._capture.pytrees import tensors_in


class _Reached(BaseException):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Run:
    """One run of a segment."""

    def __init__(self, segment: Segment, tensors: list[Tensor]) -> None:
        self._segment, self._tensors = segment, tensors
        self._positions = {index: position for position, index in enumerate(segment.given)}
        self._exchange = Exchange(PlainPickler)
        # The tensors that get a gradient, by position.
        self.leaves: dict[int, Tensor] = {}
        self._given: dict[int, Tensor] = {}
        self._versions: dict[int, int] = {}
        self._modules: list[nn.Module] = []
        self._values: list[Any] = []
        self._received = 0
        self._depth = 0
        self._surroundings: object = None

    def finish(self, watching: AbstractContextManager[None] | None = None) -> Outcome:
        try:
            with self._segment.modes.entered(), self._random_numbers():
                function, args, kwargs = self._receive()
                self._set_carried_variables()
                self._surroundings = self._surroundings_now()
                try:
                    with watching or nullcontext():
                        result = function(*args, **kwargs)
                except _Reached as reached:
                    return reached.outcome
                return self._returning(result)
        finally:
            for module in self._modules:
                intercept_calls(module, None)
            # Its snapshots refer to this run, and the cycle would keep the step's tensors alive.
            del self._exchange

    def _receive(self) -> Any:
        exchange, known = self._exchange, len(self._exchange.objects)
        value = exchange.loads(self._segment.messages[self._received], self._operand)
        self._received += 1
        if self._segment.compiles_modules:
            for index, each in enumerate(exchange.objects[known:], known):
                if isinstance(each, nn.Module):
                    self._modules.append(each)
                    intercept_calls(each, self._call)
                    exchange.forget_changes([index])
        return value

    def _operand(self, index: int) -> Any:
        if index not in self._positions:
            return self._segment.withheld[index]
        operand, position = self._segment.operands[index], self._positions[index]
        value = self._tensors[position].data
        if operand.is_number:
            return value.item()
        value = value.cpu() if operand.is_on_host else value
        leaf: Tensor
        if operand.is_parameter:
            value = value.clone() if index in self._segment.written else value
            leaf = value = nn.Parameter(value, operand.requires_grad)
        else:
            # The code may change it in place, which neither a leaf nor the program could bear.
            leaf = value.requires_grad_(operand.requires_grad)
            with torch.enable_grad():
                value = leaf.clone()
        if operand.requires_grad:
            self.leaves[position] = leaf
        vars(value).update(operand.attributes)
        self._given[index], self._versions[index] = value, version_of(value)
        return value

    def _call(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        lines = self._segment.python_lines
        place = "" if self._depth else running_line()
        if self._depth or place in lines or not self._is_worth_compiling(module, args, kwargs):
            is_whole = lines.get(place, True)
            self._depth += is_whole
            try:
                return call(*args, **kwargs)
            finally:
                self._depth -= is_whole
        if not self._can_leave():
            raise Miss(Kind.CALL, place)
        modes = Modes.now(self._segment.modes.device)
        outcome = self._send((module, args, kwargs, modes), place, self._changes())
        if self._received == len(self._segment.messages):
            raise _Reached(outcome)
        return self._receive()

    def _is_worth_compiling(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """A single layer is not worth another segment, which computed arguments would need."""
        return bool(children_of(module)) or (
            any(True for _ in module.parameters())
            and all(map(self._exchange.knows, tensors_in((args, kwargs))))
        )

    def _can_leave(self) -> bool:
        """Whether the messages can tell a compiled module all that this call would."""
        is_recomputed = has_saved_tensors_hooks() or is_in_a_functions_forward()
        is_alike = self._surroundings_now() == self._surroundings
        # A capture cannot hide a variable that is None, so the module would read it as that.
        has_set_a_none = any(
            self._values[slot] is None and self._variable(index, name) is not None
            for slot, index, name, _ in self._segment.slots or ()
        )
        return is_alike and not (is_recomputed or has_set_a_none or self.written())

    def _variable(self, index: int, name: str) -> Any:
        return objects.get(objects.namespace_of(self._exchange.objects[index], name), name)

    @staticmethod
    def _surroundings_now() -> object:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            settings = torch_settings()
        return settings, {key: id(value) for key, value in contextvars.copy_context().items()}

    def written(self) -> list[int]:
        return [i for i, value in self._given.items() if version_of(value) != self._versions[i]]

    def differing_from(self, originals: list[Tensor]) -> list[int]:
        """Unlike `written`, this finds writes through `.data` or NumPy too."""
        pairs = ((i, value, originals[self._positions[i]]) for i, value in self._given.items())
        return [
            index
            for index, now, before in pairs
            if not torch.allclose(now.detach(), before.to(now.device), 0, 0, equal_nan=True)
        ]

    def _returning(self, result: Any) -> Outcome:
        segment = self._segment
        if unforeseen := [index for index in self.written() if index not in segment.written]:
            raise Miss(Kind.WRITES, unforeseen)
        if any(leaf.grad is not None for leaf in self.leaves.values()):
            raise RuntimeError("it calls backward() itself; return the loss instead")
        # A hook on a copy would see only this call's part of the gradient.
        if any(map(backward_hooks_of, self._given.values())):
            raise Miss(Kind.RESULT, [])
        if segment.is_outermost:
            result = _with_numbers_as_tensors(result)
        made = {id(leaf) for leaf in tree_leaves(result) if self._is_a_new_object(leaf)}
        if made and segment.leaves_out_objects:
            result = tree_map_only(object, lambda x: LeftOut() if id(x) in made else x, result)
        # Other data might make it compute a tensor where it has passed an argument on.
        self._exchange.send_anew(
            value
            for index, value in self._given.items()
            if index not in segment.written and not segment.operands[index].is_state
        )
        outcome = self._send(result, None, self._changes())
        outcome.has_objects = bool(made)
        outcome.has_values = any(isinstance(x, float | np.ndarray) for x in tree_leaves(result))
        outcome.outputs += [self._given[index] for index in segment.written]
        if segment.slots is not None:
            outcome.outputs.append(self._carried_variables())
        return outcome

    def _is_a_new_object(self, leaf: object) -> bool:
        is_object = hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor | Enum | type)
        return is_object and not self._exchange.knows(leaf)

    def _changes(self) -> Changes:
        changes = self._exchange.changes()
        for _, owner, name, _ in self._segment.slots or ():
            changes.get(owner, {}).pop(name, None)
        return {index: changed for index, changed in changes.items() if changed}

    def _send(self, value: Any, place: str | None, changes: Changes) -> Outcome:
        exchange, known = self._exchange, len(self._exchange.operands)
        names = [[index, name] for index, changed in changes.items() for name in changed]
        try:
            message = exchange.dumps(value, changes)
        except Exception as error:
            raise Miss(Kind.RESULT, names) if place is None else Miss(Kind.CALL, place) from error
        expected = self._segment.expected
        if len(expected) >= self._received:
            wanted = expected[self._received - 1]
            if place is None and wanted.place is None and message != wanted.message:
                raise Miss(Kind.RESULT, names)
            if (place, message) != (wanted.place, wanted.message):
                raise Miss(Kind.CALL, self._blamed(place, wanted.place))
        return Outcome(message, place, exchange.operands[known:], changes)

    def _blamed(self, place: str | None, wanted: str | None) -> str | None:
        """Of two lines, the one that calls once more or once less is new, or else the earlier."""
        places = [each.place for each in self._segment.expected]
        if place is None or wanted is None or place not in places:
            return place or wanted
        return min(place, wanted, key=places.index)

    def _set_carried_variables(self) -> None:
        for slot, index, name, is_set in self._segment.slots or ():
            if is_set:
                namespace = objects.namespace_of(self._exchange.objects[index], name)
                objects.put(namespace, name, self._values[slot])

    def _carried_variables(self) -> Tensor:
        for slot, index, name, _ in self._segment.slots or ():
            self._values[slot] = self._variable(index, name)
        states, capacity = [*map(state_of, GLOBAL)], len(self._tensors[-1])
        return carried.pack(states, self._values, capacity, self._segment.is_outermost)

    @contextmanager
    def _random_numbers(self) -> Iterator[None]:
        """Every segment draws the same numbers, and the process keeps its own states."""
        segment = self._segment
        torchs = [torch.default_generator]
        if segment.modes.device == "cuda":
            torchs.append(torch.cuda.default_generators[torch.cuda.current_device()])
        watched = [
            (Kind.DRAWS, segment.has_seed, RandomStates(torchs)),
            (Kind.STATE, segment.slots is not None, RandomStates()),
        ]
        for generator in torchs if segment.has_seed else ():
            generator.manual_seed(int(self._tensors[len(segment.given)]))
        if segment.slots is not None:
            states, self._values = carried.unpack(self._tensors[-1])
            for interface, state in zip(GLOBAL, states, strict=True):
                set_state(interface, state)
        missed = None
        try:
            yield
        finally:
            for kind, is_foreseen, before in watched:
                if is_foreseen or before.have_changed():
                    before.put_back()
                    missed = missed if is_foreseen else kind
        if missed:
            raise Miss(missed)


def _with_numbers_as_tensors(result: Any) -> Any:
    """The numbers that `loss_fn` returns beside the loss differ from step to step."""

    def as_tensor(number: Any) -> Tensor:
        return torch.tensor(float(number), dtype=torch.float64, device="cpu")

    if isinstance(result, Mapping) and any(isinstance(x, Real) for x in result.values()):
        return {key: as_tensor(x) if isinstance(x, Real) else x for key, x in result.items()}
    has_floats = any(isinstance(leaf, float) for leaf in tree_leaves(result))
    return tree_map_only(float, as_tensor, result) if has_floats else result
