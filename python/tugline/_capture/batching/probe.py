"""Tests on random tensors whether an op that has no sharding rule keeps rows apart."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from tugline._base.errors import Error
from tugline._base.native import core
from tugline._capture import blocks
from tugline._capture.batching.alignment import Alignment
from tugline._capture.batching.eager_probe import EagerProbe
from tugline._capture.batching.forward_pass import LOOKUP_OP, ForwardPass
from tugline._capture.batching.joins import rows_of
from tugline._capture.batching.routing import Routing
from tugline._capture.batching.slices import Slice
from tugline._capture.blocks import Message
from tugline._capture.python_randomness import python_randomness_put_back

# A wide range reveals more, and small positive values are valid for more ops.
_RANGES = ((-3.0, 3.0), (0.25, 0.75))
# Integers are 0 or 1, since they may be indices. So a few results could agree by chance.
_LEAST_COMPARED = 128


class Probe:
    """Runs the whole batch's op on random tensors, and the micro-batch's on their rows."""

    def __init__(
        self,
        whole: ForwardPass,
        micro: ForwardPass,
        alignment: Alignment,
        rows: int,
        micro_rows: int,
    ) -> None:
        self._whole, self._micro, self._alignment = whole, micro, alignment
        self._rows, self._micro_rows = rows, micro_rows
        self._known: dict[str, bool] = {}
        # Each routing is kept under the index of the op that replaces it.
        self.routings: dict[int, Routing] = {}
        # The ops that it has found to keep rows apart.
        self.passed: set[int] = set()

    def __call__(self, index: int, dims: Mapping[int, core.Placement]) -> bool:
        routing = self.routings.get(index)
        op = routing.op if routing else self._whole.ops[index].op
        inputs, results = _operands(op)
        if op["type"] == LOOKUP_OP:
            # Offsets would count from the start of the whole batch.
            offsets = self._whole.recording.lookups.inputs()[results[0]][1]
            passes = offsets is None and all(
                v in dims and dims[v].dim == 0 for v in inputs + results
            )
        elif routing:
            ops = [self._whole.ops[each].op for each in routing.indices]
            pairs = {v: self._alignment.variables.get(v) for v in inputs + results}
            passes = self._passes(ops, routing.others, pairs, results, dims)
        elif (eager := self._whole.recording.eager) and id(op) in eager.segments:
            passes = index in self._alignment.ops and self._passes_as_python(index, dims)
        elif index in self._alignment.ops:
            other = self._micro.ops[self._alignment.ops[index]].op
            pairs = dict(zip(inputs + results, itertools.chain(*_operands(other)), strict=False))
            passes = self._passes([op], [other], pairs, results, dims)
        else:
            passes = False
        if passes:
            self.passed.add(index)
        return passes

    def _passes_as_python(self, index: int, dims: Mapping[int, core.Placement]) -> bool:
        op, recording = self._whole.ops[index].op, self._whole.recording
        other = self._micro.ops[self._alignment.ops[index]].op
        assert recording.eager is not None
        assert self._micro.recording.eager is not None
        ours = recording.eager.segments[id(op)]
        if (theirs := self._micro.recording.eager.segments.get(id(other))) is None:
            return False
        table = recording.recorder.table
        inputs = [dims.get(table.variable(each)) for each in ours.inputs]
        outputs = {at: dims[v] for at, v in enumerate(_operands(op)[1]) if v in dims}
        layouts = [str(table.on_example(list(each.shape))) for each in ours.inputs]
        # Repeated layers are probed only once.
        key = repr((ours.call.site.code, len(ours.segment.messages), layouts))
        if key not in self._known:
            probe = EagerProbe(ours, theirs, inputs, outputs, self._part, is_close)
            self._known[key] = recording.recorder.examples.run(
                lambda values: probe.passes(values, self._rows - self._micro_rows),
                [*map(table.fake_of, ours.inputs)],
            )
        return self._known[key]

    def _passes(
        self,
        ops: list[Message],
        others: list[Message],
        pairs: Mapping[int, int | None],
        results: list[int],
        dims: Mapping[int, core.Placement],
    ) -> bool:
        """`pairs` has the micro-batch's variable for each that the ops read or give."""
        variables = self._whole.variables
        layouts = [
            (variables[v]["dtype"], variables[v]["sizes"], variables[v].get("data")) for v in pairs
        ]
        placement = [(dims[v].dim, dims[v].repeats) if v in dims else None for v in pairs]
        calls = [
            (op["type"], [x for x in op["arguments"] if not [*blocks.variables_in([x])]])
            for op in ops
        ]
        # Repeated layers are probed only once.
        if (key := repr((calls, layouts, placement))) not in self._known:
            results = [variable for variable in results if variable in dims]
            whole = Slice(self._whole.recording, ops, results)
            theirs = [other for v in results if (other := pairs[v]) is not None]
            self._known[key] = len(theirs) == len(results) and self._try(
                whole, Slice(self._micro.recording, others, theirs), pairs, dims
            )
        return self._known[key]

    def _try(
        self,
        whole: Slice,
        micro: Slice,
        pairs: Mapping[int, int | None],
        dims: Mapping[int, core.Placement],
    ) -> bool:
        def agrees(values: dict[int, Tensor], expected: list[Tensor], first: int) -> bool:
            given = {pairs.get(v): self._part(x, dims.get(v), first) for v, x in values.items()}
            own = _dynamic_sizes(self._micro, micro.inputs)
            found = micro.run({v: own[v] if v in own else given[v] for v in micro.inputs})
            wanted = (
                self._part(x, dims[v], first) for x, v in zip(expected, whole.outputs, strict=True)
            )
            return all(map(is_close, found, wanted))

        sizes = [self._whole.variables[variable]["sizes"] for variable in whole.outputs]
        compared = (
            min(filter(None, map(math.prod, sizes)), default=0) * self._micro_rows // self._rows
        )
        generator = torch.Generator().manual_seed(0)
        for bounds in _RANGES:
            with suppress(Error, RuntimeError, KeyError), python_randomness_put_back():
                is_nonzero = not compared
                for _ in range(math.ceil(_LEAST_COMPARED / compared) if compared else 1):
                    values = self._draw(whole.inputs, bounds, generator)
                    expected = whole.run(values)
                    if not all(
                        agrees(values, expected, x) for x in (0, self._rows - self._micro_rows)
                    ):
                        return False
                    is_nonzero |= any(each.nan_to_num(0, 0, 0).any() for each in expected)
                if is_nonzero:
                    return True
        return False

    def _draw(
        self, inputs: list[int], bounds: tuple[float, float], generator: torch.Generator
    ) -> dict[int, Tensor]:
        sizes, values = self._whole.recording.recorder.table.sizes, {}
        for index in inputs:
            variable = self._whole.variables[index]
            dtype = getattr(torch, variable["dtype"])
            value = torch.empty(variable["sizes"], dtype=dtype, device="cpu")
            if sizes and index in sizes.numbers:
                values[index] = value.fill_(sizes.numbers[index])
            elif value.is_floating_point() or value.is_complex():
                values[index] = value.uniform_(*bounds, generator=generator)
            else:
                values[index] = value.random_(2, generator=generator)
            if 0 in variable["strides"]:
                first = tuple(slice(None if stride else 1) for stride in variable["strides"])
                values[index] = value[first].expand(value.shape)
        return values | _dynamic_sizes(self._whole, inputs)

    def _part(self, value: Tensor, placement: core.Placement | None, first: int) -> Tensor:
        return (
            value
            if placement is None
            else rows_of(value, placement, self._rows, first, self._micro_rows)
        )


def _dynamic_sizes(forward: ForwardPass, inputs: list[int]) -> dict[int, Tensor]:
    """The whole batch and the micro-batch each have their own value of a dynamic dimension."""
    sizes = forward.recording.recorder.table.sizes
    return {
        v: torch.tensor(sizes.example_of(v), dtype=torch.float64, device="cpu").to(
            getattr(torch, forward.variables[v]["dtype"])
        )
        for v in inputs
        if sizes and v in forward.dynamic_sizes
    }


def _operands(op: Message) -> tuple[list[int], list[int]]:
    inputs, results = ([*blocks.variables_in(op[key])] for key in ("arguments", "results"))
    return inputs, results + op["writes"]


def is_close(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape or not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(found, wanted)
    finite = wanted.nan_to_num(0, 0, 0)
    scale = finite.abs().mean().item() if finite.numel() else 0
    tolerance = max(1e-4, 2 * torch.finfo(wanted.dtype).eps)
    return torch.allclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)
