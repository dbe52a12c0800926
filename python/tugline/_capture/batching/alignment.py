"""Pairs the ops of a whole batch's forward pass with those of a micro-batch's.

The same Python code made both, but it may have read a size, and computed with it or branched on it.
"""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from tugline._base.native import core
from tugline._capture import blocks
from tugline._capture.batching.forward_pass import ForwardPass
from tugline._capture.blocks import Message


def _keeps_order(op: Message) -> bool:
    """A micro-batch of a single row often needs no such op where the whole batch has one."""
    return core.has_trait(op["type"], core.Trait.KEEPS_ORDER)


class _Side:
    def __init__(self, forward: ForwardPass) -> None:
        self.forward = forward
        sizes = forward.recording.recorder.table.sizes
        self._numbers = sizes.numbers if sizes else {}
        by_call: dict[int, list[int]] = defaultdict(list)
        for index, each in enumerate(forward.ops):
            if each.call is not None and not forward.is_about_sizes(each.op):
                by_call[each.call].append(index)
        # Each call is paired with the indices of its ops.
        self.calls = [
            (call, by_call[number])
            for number, call in enumerate(forward.recording.log.calls)
            if call.results or by_call[number]
        ]
        # Variables with the same label hold the same values, apart from their rows.
        self.labels: dict[int, Hashable] = {
            index: (variable["kind"], variable.get("name"), variable.get("data"))
            for index, variable in enumerate(forward.variables)
            if "kind" in variable
        }
        # The storages that only this side has written.
        self.diverged: set[int] = set()

    def ops(self, indices: list[int]) -> list[Message]:
        return [self.forward.ops[index].op for index in indices]

    def inputs(self, ops: list[Message]) -> list[Hashable]:
        """Returns the labels of the variables that `ops` read and do not define."""
        made, found = blocks.defined_by(ops), []
        for op in ops:
            for variable in blocks.variables_in(op["arguments"]):
                # A callback's pickles hold its sizes.
                is_pickle = "data" in self.forward.variables[variable] and "python" in op["type"]
                if variable not in made and variable not in self._numbers and not is_pickle:
                    is_diverged = self.forward.storage(variable) in self.diverged
                    found.append(object() if is_diverged else self.labels.get(variable, object()))
        return found

    def messages(self, op: Message) -> list[bytes] | None:
        """Returns what a segment of a function that runs as Python is sent."""
        eager = self.forward.recording.eager
        recorded = eager.segments.get(id(op)) if eager else None
        return recorded.segment.messages if recorded else None

    def literal(self, value: Message) -> Any:
        """Returns the plain value of an argument, or None for a tensor."""
        if "list" not in value:
            return (
                self._numbers.get(value["variable"]) if "variable" in value else [*value.values()]
            )
        items = [self.literal(item) for item in value["list"]["items"]]
        return [item[0] if isinstance(item, list) and len(item) == 1 else item for item in items]

    def skip(self, indices: list[int]) -> bool:
        """Skips a call that the other side lacks, and returns whether it changes no value."""
        ops = self.ops(indices)
        if not all(map(_keeps_order, ops)):
            self.diverged.update(blocks.written_storages(ops, self.forward.variables))
            return False
        for op in ops:
            source = op["arguments"][0]["variable"]
            self.labels.update(dict.fromkeys(blocks.defined_by([op]), self.inputs([op])[0]))
            if self.forward.storage(source) in self.diverged:
                return False
        return True


class Alignment:
    """Maps the indices of the whole batch's ops and variables to the micro-batch's."""

    def __init__(self, whole: ForwardPass, micro: ForwardPass) -> None:
        self.ops: dict[int, int] = {}
        self.variables: dict[int, int] = {}
        self.differing: set[int] = set()
        self.resized: set[int] = set()
        self._whole, self._micro = sides = _Side(whole), _Side(micro)
        named = {label: index for index, label in self._micro.labels.items()}
        self.variables = {i: named[x] for i, x in self._whole.labels.items() if x in named}
        self._new_labels = itertools.count()
        keys, other_keys = ([call.key for call, _ in side.calls] for side in sides)
        matcher = difflib.SequenceMatcher(None, keys, other_keys, autojunk=False)
        for tag, *bounds in matcher.get_opcodes():
            ours, theirs = range(*bounds[:2]), range(*bounds[2:])
            if tag == "equal":
                for pair in zip(ours, theirs, strict=True):
                    self._pair_calls(*pair)
                continue
            for index in theirs:
                self._micro.skip(self._micro.calls[index][1])
            for index in ours:
                self._skip(self._whole.calls[index][1])

    def _skip(self, indices: list[int]) -> None:
        if not self._whole.skip(indices):
            self.differing.update(indices)

    def _pair_calls(self, ours: int, theirs: int) -> None:
        whole, micro = self._whole, self._micro
        (call, indices), (other, other_indices) = whole.calls[ours], micro.calls[theirs]
        ops, other_ops = whole.ops(indices), micro.ops(other_indices)
        is_alike = [op["type"] for op in ops] == [op["type"] for op in other_ops]
        only_reshapes = all(map(_keeps_order, ops + other_ops))
        if only_reshapes and not (ops and other_ops):
            # A call such as `contiguous` may return its argument, and record no op.
            self._skip(indices)
            micro.skip(other_indices)
            self._pair_results(call.results, other.results, relabels=False)
            return

        inputs, other_inputs = whole.inputs(ops), micro.inputs(other_ops)
        if is_alike:
            agrees = inputs == other_inputs
        else:
            agrees = set(inputs) == set(other_inputs) and (
                only_reshapes or call.numbers == other.numbers
            )
        if not agrees:
            self.differing.update(indices)
        pairs = (
            zip(indices, other_indices, strict=True) if is_alike else self._kernels(ours, theirs)
        )
        for index, other_index in pairs:
            self.ops[index] = other_index
            op, other_op = whole.forward.ops[index].op, micro.forward.ops[other_index].op
            self._compare(index, op, other_op)
            made, other_made = ([*blocks.variables_in(each["results"])] for each in (op, other_op))
            self._pair_results(made, other_made, relabels=True)
        self._pair_results(call.results, other.results, relabels=True)

    def _kernels(self, ours: int, theirs: int) -> Iterator[tuple[int, int]]:
        """Pairs the ops that compute, and that both calls have equally often."""
        by_type: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for number, (side, call) in enumerate(((self._whole, ours), (self._micro, theirs))):
            for index in side.calls[call][1]:
                by_type[side.forward.ops[index].op["type"]][number].append(index)
        # Which of these ops a call makes depends on the strides.
        incidental = core.Trait.KEEPS_ORDER, core.Trait.TRANSPOSE, core.Trait.MATMUL
        for kind, (indices, others) in by_type.items():
            if len(indices) == len(others) and not any(core.has_trait(kind, x) for x in incidental):
                yield from zip(indices, others, strict=True)

    def _pair_results(self, ours: list[Any], theirs: list[Any], relabels: bool) -> None:
        for variable, other in zip(ours, theirs, strict=False):
            if variable is None or other is None or variable in self.variables:
                continue
            self.variables[variable] = other
            if relabels and other not in self._micro.labels:
                self._micro.labels[other] = next(self._new_labels)
            if relabels:
                self._whole.labels[variable] = self._micro.labels[other]

    def _compare(self, index: int, op: Message, other: Message) -> None:
        # Python code may have been given the number of rows.
        if self._whole.messages(op) != self._micro.messages(other):
            self.resized.add(index)
        for value, other_value in zip(op["arguments"], other["arguments"], strict=True):
            literal, other_literal = self._whole.literal(value), self._micro.literal(other_value)
            if repr(literal) == repr(other_literal):
                continue
            is_size = "list" in value or core.has_trait(op["type"], core.Trait.TAKES_SIZES)
            (self.resized if is_size else self.differing).add(index)
