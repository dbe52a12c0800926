"""Finds out by trial whether an op that has no axis rule keeps rows apart."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tugline._batching.alignment import Alignment
from tugline._batching.forward_pass import LOOKUP_OP, ForwardPass
from tugline._batching.joins import rows_of
from tugline._batching.slices import Slice
from tugline._capture import blocks
from tugline._capture.side_effects import python_randomness_put_back
from tugline._errors import Error
from tugline._native import core

# Wide values show more, and small ones suit more ops, such as those that take indices.
_RANGES = (((-3.0, 3.0), 1000), ((0.25, 0.75), 2))


class Probe:
    """Runs the whole batch's op on random tensors, and the micro-batch's on their rows."""

    def __init__(
        self,
        whole: ForwardPass,
        piece: ForwardPass,
        alignment: Alignment,
        rows: int,
        piece_rows: int,
    ) -> None:
        self._whole, self._piece, self._alignment = whole, piece, alignment
        self._rows, self._piece_rows = rows, piece_rows
        self._known: dict[str, bool] = {}
        # The ops that it has found to keep rows apart.
        self.passed: set[int] = set()

    def __call__(self, index: int, dims: Mapping[int, core.BatchDim]) -> bool:
        op = self._whole.ops[index].op
        used = [*blocks.variables_in(op["arguments"]), *blocks.variables_in(op["results"])]
        if op["type"] == LOOKUP_OP:
            # Offsets would count from the start of the whole batch.
            offsets = self._whole.recording.lookups.inputs()[used[-1]][1]
            passes = offsets is None and all(v in dims and dims[v].dim == 0 for v in used)
        elif index in self._alignment.ops:
            variables = [self._whole.variables[each] for each in used]
            key = [(v["dtype"], v["sizes"], v.get("data")) for v in variables]
            literals = [each for each in op["arguments"] if not [*blocks.variables_in([each])]]
            along = [(dims[v].dim, dims[v].repeats) if v in dims else None for v in used]
            if (name := repr((op["type"], key, literals, along))) not in self._known:
                self._known[name] = self._try(index, dims)
            passes = self._known[name]
        else:
            passes = False
        if passes:
            self.passed.add(index)
        return passes

    def _try(self, index: int, dims: Mapping[int, core.BatchDim]) -> bool:
        sides = (self._whole, index), (self._piece, self._alignment.ops[index])
        ops = [side.ops[number].op for side, number in sides]
        inputs, others = ([*blocks.variables_in(op["arguments"])] for op in ops)
        made, others_made = ([*blocks.variables_in(op["results"]), *op["writes"]] for op in ops)
        results = [pair for pair in zip(made, others_made, strict=True) if pair[0] in dims]
        if len(inputs) != len(others):
            return False
        for floats, integers in _RANGES:
            try:
                with python_randomness_put_back():
                    whole = Slice(self._whole.recording, ops[:1], [v for v, _ in results])
                    piece = Slice(self._piece.recording, ops[1:], [v for _, v in results])
                    values = self._draw(whole.inputs, floats, integers)
                    expected = whole.run(values)
                    return all(
                        _is_close(found, self._part(wanted, dims[variable], first))
                        for first in (0, self._rows - self._piece_rows)
                        for found, wanted, variable in zip(
                            piece.run(
                                {
                                    other: self._part(values[own], dims.get(own), first)
                                    for own, other in zip(inputs, others, strict=True)
                                    if own in values
                                }
                            ),
                            expected,
                            whole.outputs,
                            strict=True,
                        )
                    )
            except (Error, RuntimeError):
                continue
        return False

    def _draw(self, inputs: list[int], floats: tuple[float, float], end: int) -> dict[int, Tensor]:
        generator, values = torch.Generator().manual_seed(0), {}
        sizes = self._whole.recording.recorder.table.sizes
        for index in inputs:
            variable = self._whole.variables[index]
            dtype = getattr(torch, variable["dtype"])
            value = torch.empty(variable["sizes"], dtype=dtype, device="cpu")
            if sizes and index in sizes.numbers:
                values[index] = value.fill_(sizes.numbers[index])
            elif value.is_floating_point() or value.is_complex():
                values[index] = value.uniform_(*floats, generator=generator)
            else:
                most = 2 if dtype == torch.bool else min(end, torch.iinfo(dtype).max)
                values[index] = value.random_(most, generator=generator)
        return values

    def _part(self, value: Tensor, along: core.BatchDim | None, first: int) -> Tensor:
        return (
            value if along is None else rows_of(value, along, self._rows, first, self._piece_rows)
        )


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape or not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(found, wanted)
    finite = wanted.nan_to_num(0, 0, 0)
    scale = finite.abs().mean().item() if finite.numel() else 0
    tolerance = max(1e-4, 2 * torch.finfo(wanted.dtype).eps)
    # A result with nothing in it would show no mixing.
    return scale > 0 and torch.allclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)
