"""A recorded forward pass as one flat list of ops, which is how the batch axis is followed."""

from dataclasses import dataclass

from tugline._capture import blocks
from tugline._capture.blocks import Message
from tugline._capture.step import Recording

# This op links a SparseEmbedding's keys to the feed that holds their rows. It never runs.
LOOKUP_OP = "tugline::lookup"
GUARD_OP = "tugline::guard"
_ASSIGN_OP = "tugline::assign"


@dataclass
class FlatOp:
    op: Message
    # The index of its call in the `CallLog`, or None if the op was not recorded.
    call: int | None
    # The top-level op that contains it, which may be the op itself.
    outer: Message


class ForwardPass:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.variables = recording.recorder.variables
        self.ops: list[FlatOp] = []
        self._calls = {id(each.op): each.call for each in recording.recorder.forward_ops}
        lookups = recording.lookups.inputs()
        for op in recording.recorder.ops:
            for feed in blocks.read_by([op]) & lookups.keys():
                keys = [each for each in lookups.pop(feed) if each is not None]
                self._add_unrecorded(LOOKUP_OP, keys, op, results=[{"variable": feed}])
            self._add(op, op)
        table = recording.recorder.table
        # The variables that hold a dynamic dimension, or a number computed from those.
        self.dynamic_sizes = table.sizes.of_dynamic_dims.keys() if table.sizes else set()
        for state, new in recording.effects.rebound:
            target, source = table.known_variable(state), table.variable(new)
            if target is None:
                with recording.resumed():
                    target = table.variable(state)
            producers = (each.op for each in self.ops if source in blocks.defined_by([each.op]))
            like = next(producers, self.ops[-1].op)
            self._add_unrecorded("aten::copy_", [target, source], like, writes=[target])

    def storage(self, variable: int) -> int:
        return int(self.variables[variable]["storage"])

    def is_about_sizes(self, op: Message) -> bool:
        table = self.recording.recorder.table
        made = (id(table.tensors[variable]) for variable in blocks.defined_by([op]))
        is_arithmetic = table.sizes is not None and not table.sizes.arithmetic.isdisjoint(made)
        return is_arithmetic or op["type"] == "tugline::size"

    def program(self, fetches: list[int]) -> Message:
        ops = [each.op for each in self.ops]
        feeds = self.recording.feeds
        return {"variables": self.variables, "ops": ops, "feeds": feeds, "fetches": fetches}

    def _add(self, op: Message, outer: Message) -> None:
        call = self._calls.get(id(op))
        if op["type"] == _ASSIGN_OP:
            pairs = zip(
                *(blocks.variables_in(op[k]) for k in ("arguments", "results")), strict=True
            )
            for source, target in pairs:
                fields = {"arguments": [{"variable": source}], "results": [{"variable": target}]}
                self.ops.append(FlatOp(op | fields | {"type": "aten::alias"}, call, outer))
        elif "blocks" in op:
            for inner in blocks.inner_ops(op):
                self._add(inner, outer)
            # The op itself is kept only for its predicate.
            choice = {"arguments": op["arguments"][:-1], "results": [], "writes": [], "blocks": []}
            self.ops.append(FlatOp(op | choice, call, outer))
        else:
            self.ops.append(FlatOp(op, call, outer))

    def _add_unrecorded(
        self, kind: str, inputs: list[int], like: Message, **fields: object
    ) -> None:
        op: Message = {key: like[key] for key in ("module", "source")}
        op |= {"type": kind, "arguments": [{"variable": each} for each in inputs]}
        op |= {"results": [], "writes": [], **fields}
        self.ops.append(FlatOp(op, None, op))
