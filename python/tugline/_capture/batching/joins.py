"""Joins the micro-batches' values into the whole batch's, and splits its gradient among them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tugline._base.native import core

Reduce = core.ReduceOp


def rows_of(whole: Tensor, placement: core.Placement, rows: int, first: int, count: int) -> Tensor:
    dim = placement.dim
    inner = whole.shape[dim] // placement.repeats // rows
    apart = torch.unflatten(whole, dim, (placement.repeats, rows, inner))
    return apart.narrow(dim + 1, first, count).flatten(dim, dim + 2)


def joined(join: core.Join, parts: Sequence[Tensor], sizes: list[int]) -> Tensor:
    """The result shares no memory with `parts`."""
    if join.placement.is_sharded:
        dim, repeats = join.placement.dim, join.placement.repeats
        # `squeeze()` drops the batch dimension of a single row.
        parts = [torch.atleast_1d(part) for part in parts]
        apart = [part.unflatten(dim, (repeats, part.shape[dim] // repeats)) for part in parts]
        return torch.cat(apart, dim + 1).flatten(dim, dim + 1)
    if (reduce := join.placement.reduce) == Reduce.NONE:
        return parts[0].clone()
    stacked = torch.stack(list(parts))
    if reduce in (Reduce.MAX, Reduce.MIN):
        return stacked.amax(0) if reduce == Reduce.MAX else stacked.amin(0)
    if stacked.is_floating_point():
        stacked = stacked.double()
    if reduce == Reduce.MEAN:
        weights = torch.tensor(sizes, dtype=torch.float64, device="cpu") / sum(sizes)
        stacked = stacked * weights.view(-1, *[1] * parts[0].dim())
    return stacked.sum(0).to(parts[0].dtype)


def gradients_of_parts(join: core.Join, gradient: Tensor, sizes: list[int]) -> list[Tensor]:
    """Each result is 1-d, because a 0-d feed would stay on the host."""
    rows = sum(sizes)
    if join.placement.is_sharded:
        starts = itertools.accumulate(sizes, initial=0)
        return [
            rows_of(gradient, join.placement, rows, first, count).contiguous().view(-1)
            for first, count in zip(starts, sizes, strict=False)
        ]
    flat = gradient.contiguous().view(-1)
    weighted = {
        n: flat if join.placement.reduce == Reduce.SUM else flat * (n / rows) for n in set(sizes)
    }
    return [weighted[count] for count in sizes]
