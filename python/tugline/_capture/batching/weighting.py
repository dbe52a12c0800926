"""Finds the results that a micro-batch's own code gets right, if it is weighted by its rows."""

import torch
from torch import Tensor

from tugline._base.errors import Error
from tugline._base.native import core
from tugline._capture import blocks
from tugline._capture.batching.analysis import Analysis, UncuttableError
from tugline._capture.batching.slices import Slice
from tugline._capture.batching.tail import Tail
from tugline._capture.blocks import Message

# These two are added up, and all other results are averaged.
SUMS = ("loss_sum", "count")


def row_weighted_results(analysis: Analysis, tail: Tail) -> set[str]:
    """A result that is linear in the sums qualifies if its factors are equal in both captures."""
    whole, micro = analysis.whole.recording, analysis.micro.recording
    if list(micro.results) != list(whole.results):
        return set()
    names = [n for n, linear in zip(whole.results, analysis.cut.is_linear, strict=False) if linear]
    return {name for name in names if _has_the_same_factors(analysis, tail, name)}


def _has_the_same_factors(analysis: Analysis, tail: Tail, name: str) -> bool:
    whole, micro = analysis.whole.recording, analysis.micro.recording
    fraction, generator = analysis.micro_rows / analysis.rows, torch.Generator().manual_seed(0)
    joins = {join.variable: join for join in analysis.cut.joins}
    ours = dict(zip(whole.feeds, whole.subject.batch.tensors.values(), strict=True))
    theirs = dict(zip(micro.feeds, micro.subject.batch.tensors.values(), strict=True))
    try:
        first = tail.slice([whole.recorder.table.variable(whole.results[name])], given=joins)
        for variable in first.inputs:
            described, join = whole.recorder.variables[variable], joins.get(variable)
            if variable in ours and described["sizes"]:
                continue
            # The user's scalars are random too, since a weight of 0 would hide its term.
            value = 1 + torch.rand(
                described["sizes"], generator=generator, dtype=torch.float64, device="cpu"
            )
            is_sum = join is not None and join.placement.reduce == core.ReduceOp.SUM
            ours[variable] = value
            theirs[analysis.counterpart(variable)] = value * fraction if is_sum else value
        result = [micro.recorder.table.variable(micro.results[name])]
        ops = _without_the_body(analysis, theirs, result)
        found = Slice(micro, ops, result).run(theirs)[0]
        wanted = first.run(ours)[0]
    except (UncuttableError, Error, KeyError):
        return False
    is_summed = name in SUMS and "loss_sum" in whole.results
    kinds = [each.dtype for each in (found, wanted) if each.is_floating_point()]
    tolerance = max([1e-6, *(2 * torch.finfo(kind).eps for kind in kinds)])
    wanted = wanted.double() * (fraction if is_summed else 1)
    return torch.allclose(found.double().view(-1), wanted.view(-1), tolerance, 0)


def _without_the_body(
    analysis: Analysis, given: dict[int, Tensor], result: list[int]
) -> list[Message]:
    """Returns the micro-batch's own ops, from where the tail begins."""
    micro = analysis.micro
    kept = {
        micro.storage(analysis.counterpart(join.variable))
        for join in analysis.cut.joins
        if not join.is_overwritten
    }
    ops = micro.recording.recorder.ops
    ops = [op for op in ops if kept.isdisjoint(map(micro.storage, op["writes"]))]
    return blocks.backward_slice(ops, micro.variables, result, given)
