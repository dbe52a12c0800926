"""Asks the runtime's axis rules where a forward pass can be cut along one axis of its batch."""

import dataclasses
import warnings
from collections.abc import Iterator
from itertools import islice

from torch import nn

from tugline._base.errors import Error
from tugline._base.native import core
from tugline._capture import blocks
from tugline._capture.batch import Batch, BatchDims
from tugline._capture.batching.alignment import Alignment
from tugline._capture.batching.forward_pass import GUARD_OP, LOOKUP_OP, ForwardPass
from tugline._capture.batching.probe import Probe
from tugline._capture.batching.routing import routings_like
from tugline._capture.blocks import Message
from tugline._capture.step import Recording

# Each candidate costs one capture of the forward pass.
_MAX_CANDIDATES = 4
_NOTHING: Message = {"type": "tugline::nothing"}


class UncuttableError(Exception):
    def __init__(self, reason: str, op: Message | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.op = op or {}


def candidates(batch: Batch) -> Iterator[BatchDims]:
    """Yields the axes that may hold the rows, the likeliest first."""
    return islice(_distinct(_all_candidates(batch)), _MAX_CANDIDATES)


def _all_candidates(batch: Batch) -> Iterator[BatchDims]:
    shapes = {path: [*tensor.shape] for path, tensor in batch.tensors.items()}
    largest = sorted(shapes, key=lambda path: -batch.tensors[path].numel())
    found: list[BatchDims] = []
    for dim in (0, 1):
        for rows in dict.fromkeys(shapes[p][dim] for p in largest if len(shapes[p]) > dim):
            holders = {path: sizes for path, sizes in shapes.items() if rows in sizes}
            dims: BatchDims = {
                path: dim if sizes[dim : dim + 1] == [rows] else sizes.index(rows)
                for path, sizes in holders.items()
            }
            # Other sizes may equal the rows by chance.
            exact: BatchDims = {path: dim for path, own in dims.items() if own == dim}
            found.append(exact if dim == 0 else dims)
            yield found[-1]
    for dims in found:
        for shared in reversed(dims):
            yield {path: dim for path, dim in dims.items() if path != shared}


def _distinct(all_dims: Iterator[BatchDims]) -> Iterator[BatchDims]:
    seen: list[BatchDims] = [{}]
    for dims in all_dims:
        if dims not in seen:
            seen.append(dims)
            yield dims


def first_statistics(whole: ForwardPass) -> Message | None:
    """Returns the first op that writes a buffer, unless it writes the same value each time."""
    recorder, ops = whole.recording.recorder, [each.op for each in whole.ops]
    written = blocks.written_storages(ops, whole.variables) & recorder.state.keys()
    if not written:
        return None
    changing = recorder.following(
        written | {i for i, t in recorder.state.items() if t.requires_grad}
    )
    read: set[int] = set()
    for op in ops:
        if targets := written.intersection(map(whole.storage, op["writes"])):
            source = op["arguments"][1].get("variable") if op["type"] == "aten::copy_" else None
            if source is None or source in changing or targets & read:
                return op
        read.update(map(whole.storage, blocks.read_by([op])))
    return None


class Analysis:
    """Compares a micro-batch's forward pass with the whole batch's. Raises UncuttableError."""

    def __init__(self, whole: ForwardPass, dims: BatchDims, micro_rows: int) -> None:
        self.whole, self.micro_rows = whole, micro_rows
        subject = whole.recording.subject
        self.rows = subject.batch.rows_along(dims)
        batch = subject.batch.first_micro_batch(dims, micro_rows)
        recording = Recording(dataclasses.replace(subject, batch=batch), whole.recording)
        try:
            # The whole batch has given the warnings, and a wrong axis would give false ones.
            with warnings.catch_warnings(action="ignore"):
                recording.forward(logs_calls=True)
        except Error:
            # The tail may fail on a few rows. If the body failed, the comparison will show that.
            recording.results = {}
        self.micro = ForwardPass(recording)
        self.alignment = Alignment(whole, self.micro)
        self._probe = Probe(whole, self.micro, self.alignment, self.rows, micro_rows)
        self.cut = self._follow(dims)
        self._check()

    def counterpart(self, variable: int) -> int:
        if variable not in self.alignment.variables:
            producers = (x.op for x in self.whole.ops if variable in blocks.defined_by([x.op]))
            raise UncuttableError("it runs differently on a micro-batch", next(producers, None))
        return self.alignment.variables[variable]

    def micro_batch_op(self, index: int) -> Message:
        if index not in self.alignment.ops or index in self.alignment.differing:
            raise UncuttableError("it runs differently on a micro-batch", self.whole.ops[index].op)
        return self.micro.ops[self.alignment.ops[index]].op

    def _follow(self, dims: BatchDims) -> core.BatchCut:
        whole, alignment, recording = self.whole, self.alignment, self.whole.recording
        recorder, query = recording.recorder, core.BatchQuery()
        paths = zip(recording.feeds, recording.subject.batch.tensors, strict=True)
        query.rows, query.micro_batch_rows = self.rows, self.micro_rows
        query.feeds = {
            feed: core.Placement.sharded(dims[path]) for feed, path in paths if path in dims
        }
        query.micro_batch_sizes = {
            ours: [*self.micro.variables[theirs]["sizes"]]
            for ours, theirs in alignment.variables.items()
        }
        query.resized = alignment.resized
        tensors = recorder.table.tensors
        query.differentiable = {index for index, t in enumerate(tensors) if t.requires_grad}
        query.weights = set(recording.lookups.feeds()) | {
            index
            for index, tensor in recorder.state.items()
            if tensor.requires_grad or isinstance(tensor, nn.Parameter)
        }
        query.probe = self._probe
        fetches = [
            *map(recorder.table.variable, (*recording.results.values(), *recording.side_outputs))
        ]
        program = whole.program(fetches)
        cut = first = self._cut(program, query)
        while cut.obstacle_op >= 0:
            obstacle = program["ops"][cut.obstacle_op]
            routings = routings_like(obstacle, whole, self.micro, alignment, fetches)
            if routings.keys() <= self._probe.routings.keys():
                return first
            self._probe.routings |= routings
            query.resized -= {index for each in routings.values() for index in each.indices}
            for last, routing in routings.items():
                for index in routing.indices:
                    program["ops"][index] = routing.op if index == last else _NOTHING
            cut = self._cut(program, query)
        return first if self._probe.routings.keys() & cut.tail else cut

    def _cut(self, program: Message, query: core.BatchQuery) -> core.BatchCut:
        ops, differing = self.whole.ops, set(self.alignment.differing)
        while True:
            query.differing = differing
            cut = core.cut_batch(program, query)
            # An op with blocks is in the tail as a whole, or not at all.
            outer = {id(ops[index].outer) for index in cut.tail}
            inside = {i for i, x in enumerate(ops) if id(x.outer) in outer and x.op is not x.outer}
            if inside <= differing:
                return cut
            differing |= inside

    def _check(self) -> None:
        cut, ops = self.cut, self.whole.ops
        if cut.obstacle:
            raise UncuttableError(
                cut.obstacle, ops[cut.obstacle_op].op if cut.obstacle_op >= 0 else None
            )
        if all(join.is_early for join in cut.joins):
            raise UncuttableError("the result does not depend on the model")
        for index, each in enumerate(ops):
            if each.op["type"] == LOOKUP_OP and index not in self._probe.passed:
                raise UncuttableError("the keys of a SparseEmbedding are not by rows", each.op)
        tail = set(cut.tail)
        guards = [i for i, each in enumerate(ops) if each.op["type"] == GUARD_OP and i not in tail]
        for index in (*guards, *cut.statistics):
            if ops[index].call is not None and index not in self.alignment.ops:
                raise UncuttableError("it runs differently on a micro-batch", ops[index].op)
        if len(self.whole.recording.effects.rebound) != len(self.micro.recording.effects.rebound):
            raise UncuttableError("it fails on a micro-batch")
