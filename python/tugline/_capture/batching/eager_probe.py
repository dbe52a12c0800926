"""Tests whether a function that runs as Python keeps rows apart, as a loop over experts does.

Such code branches on the data, so agreeing results prove nothing about a branch that no test took.
Each line that reads from a tensor must therefore have read something else for the micro-batch than
for the whole batch, with results that agree nonetheless.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tugline._base.native import core
from tugline._capture.eager.misses import Miss
from tugline._capture.eager.runs import Run
from tugline._capture.eager.segment_ops import RecordedSegment
from tugline._capture.eager.segments import Segment
from tugline._capture.eager.watching import Observations

# It takes a value, its placement and the first row, and returns a micro-batch's part.
TakePart = Callable[[Tensor, core.Placement | None, int], Tensor]


class EagerProbe:
    def __init__(
        self,
        whole: RecordedSegment,
        micro: RecordedSegment,
        inputs: list[core.Placement | None],
        outputs: Mapping[int, core.Placement],
        part: TakePart,
        is_close: Callable[[Tensor, Tensor], bool],
    ) -> None:
        self._whole, self._micro = whole.segment, micro.segment
        self._inputs, self._outputs, self._part, self._is_close = inputs, outputs, part, is_close

    def passes(self, values: list[Tensor], last_start: int) -> bool:
        whole, micro = self._whole, self._micro
        if whole.has_seed or whole.slots is not None or whole.given != micro.given:
            return False
        if any(whole.operands[index].is_number for index in whole.given):
            return False
        read, varied = set[str](), set[str]()
        for batch in (values, self._skewed(values, False), self._skewed(values, True)):
            try:
                expected, ours = _run(whole, batch)
                for first in (0, last_start):
                    parts = zip(batch, self._inputs, strict=True)
                    found, theirs = _run(micro, [self._part(*each, first) for each in parts])
                    if ours.reads_floats or theirs.reads_floats or len(found) != len(expected):
                        return False
                    for index, placement in self._outputs.items():
                        wanted = self._part(expected[index], placement, first)
                        if not self._is_close(found[index], wanted):
                            return False
                    read |= (lines := ours.reads.keys() | theirs.reads.keys())
                    varied |= {x for x in lines if ours.reads.get(x) != theirs.reads.get(x)}
            except (Exception, Miss):
                return False
        return read == varied

    def _skewed(self, values: list[Tensor], everywhere: bool) -> list[Tensor]:
        """Repeats one token all over the first micro-batch, or over all. Few experts get those."""
        skewed = []
        for value, placement in zip(values, self._inputs, strict=True):
            if placement is not None and value.numel():
                dims = max(value.dim() - 1, placement.dim + 1)
                alike = value[(slice(1),) * dims].expand(value.shape).contiguous()
                numbers = torch.arange(value.numel(), device=value.device).view(value.shape)
                chosen = torch.isin(numbers, self._part(numbers, placement, 0)) | everywhere
                value = torch.where(chosen, alike, value)
            skewed.append(value)
        return skewed


def _run(segment: Segment, values: list[Tensor]) -> tuple[list[Any], Observations]:
    observations = Observations()
    outputs = Run(segment, values).finish(observations.watching()).outputs
    return [each.detach() for each in outputs], observations
