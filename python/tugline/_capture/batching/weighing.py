"""Finds the results that a micro-batch's own code gets right, if it is weighed by its rows."""

import torch
from torch import Tensor

from tugline._base.errors import Error
from tugline._base.native import core
from tugline._capture.batching.analysis import Analysis, UncuttableError
from tugline._capture.batching.slices import Slice, ops_behind
from tugline._capture.batching.tail import Tail
from tugline._capture.blocks import Message

# These two are added up, and all other results are averaged.
SUMS = ("loss_sum", "count")


def weighable_results(analysis: Analysis, tail: Tail) -> set[str]:
    """A result that is linear in the sums is so if it also has the same factors on both sides."""
    whole, piece = analysis.whole.recording, analysis.piece.recording
    if list(piece.results) != list(whole.results):
        return set()
    names = [n for n, linear in zip(whole.results, analysis.cut.is_linear, strict=False) if linear]
    return {name for name in names if _has_the_same_factors(analysis, tail, name)}


def _has_the_same_factors(analysis: Analysis, tail: Tail, name: str) -> bool:
    whole, piece = analysis.whole.recording, analysis.piece.recording
    share, generator = analysis.piece_rows / analysis.rows, torch.Generator().manual_seed(0)
    joins = {join.variable: join for join in analysis.cut.joins}
    ours = dict(zip(whole.feeds, whole.subject.batch.tensors.values(), strict=True))
    theirs = dict(zip(piece.feeds, piece.subject.batch.tensors.values(), strict=True))
    try:
        first = tail.slice([whole.recorder.table.variable(whole.results[name])], given=joins)
        for variable in first.inputs:
            described, join = whole.recorder.variables[variable], joins.get(variable)
            if variable in ours and described["sizes"]:
                continue
            # Also for what the user has given, since a weight of 0 would hide its term.
            value = 1 + torch.rand(
                described["sizes"], generator=generator, dtype=torch.float64, device="cpu"
            )
            is_sum = join is not None and join.kind == core.JoinKind.SUM
            ours[variable] = value
            theirs[analysis.counterpart(variable)] = value * share if is_sum else value
        result = [piece.recorder.table.variable(piece.results[name])]
        ops = _without_the_body(analysis, theirs, result)
        found = Slice(piece, ops, result).run(theirs)[0]
        wanted = first.run(ours)[0]
    except (UncuttableError, Error, KeyError):
        return False
    is_summed = name in SUMS and "loss_sum" in whole.results
    kinds = [each.dtype for each in (found, wanted) if each.is_floating_point()]
    tolerance = max([1e-6, *(2 * torch.finfo(kind).eps for kind in kinds)])
    wanted = wanted.double() * (share if is_summed else 1)
    return torch.allclose(found.double().view(-1), wanted.view(-1), tolerance, 0)


def _without_the_body(
    analysis: Analysis, given: dict[int, Tensor], result: list[int]
) -> list[Message]:
    """The micro-batch's own ops, from where the tail begins."""
    piece = analysis.piece
    kept = {
        piece.storage(analysis.counterpart(join.variable))
        for join in analysis.cut.joins
        if not join.is_overwritten
    }
    ops = piece.recording.recorder.ops
    ops = [op for op in ops if kept.isdisjoint(map(piece.storage, op["writes"]))]
    return ops_behind(ops, piece.variables, result, given)
