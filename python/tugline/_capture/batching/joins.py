"""From the micro-batches' values of a variable to the whole batch's, and back for its gradient."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tugline._base.native import core

Kind = core.JoinKind


def rows_of(whole: Tensor, along: core.BatchDim, rows: int, first: int, count: int) -> Tensor:
    dim = along.dim
    inner = whole.shape[dim] // along.repeats // rows
    apart = torch.unflatten(whole, dim, (along.repeats, rows, inner))
    return apart.narrow(dim + 1, first, count).flatten(dim, dim + 2)


def joined(join: core.Join, parts: Sequence[Tensor], piece_rows: list[int]) -> Tensor:
    """It shares no memory with `parts`."""
    if join.kind == Kind.CONCATENATE:
        dim, repeats = join.along.dim, join.along.repeats
        # `squeeze()` leaves nothing of a single row.
        parts = [torch.atleast_1d(part) for part in parts]
        apart = [part.unflatten(dim, (repeats, part.shape[dim] // repeats)) for part in parts]
        return torch.cat(apart, dim + 1).flatten(dim, dim + 1)
    if join.kind == Kind.ANY:
        return parts[0].clone()
    stacked = torch.stack(list(parts))
    if join.kind in (Kind.MAX, Kind.MIN):
        return stacked.amax(0) if join.kind == Kind.MAX else stacked.amin(0)
    if stacked.is_floating_point():
        stacked = stacked.double()
    if join.kind == Kind.MEAN:
        shares = torch.tensor(piece_rows, dtype=torch.float64, device="cpu") / sum(piece_rows)
        stacked = stacked * shares.view(-1, *[1] * parts[0].dim())
    return stacked.sum(0).to(parts[0].dtype)


def gradients_of_parts(join: core.Join, gradient: Tensor, piece_rows: list[int]) -> list[Tensor]:
    """Each is flat, and so is no number that would stay on the host."""
    rows = sum(piece_rows)
    if join.kind == Kind.CONCATENATE:
        starts = itertools.accumulate(piece_rows, initial=0)
        return [
            rows_of(gradient, join.along, rows, first, count).contiguous().view(-1)
            for first, count in zip(starts, piece_rows, strict=False)
        ]
    flat = gradient.contiguous().view(-1)
    shares = {n: flat if join.kind == Kind.SUM else flat * (n / rows) for n in set(piece_rows)}
    return [shares[count] for count in piece_rows]
