"""Normalises dense inputs, which may be missing or huge."""

from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tugline._jobs.files.ctr_tables import ModelTable

# The prefix of the buffers' names in a model's state.
PREFIX = "@norm."

_KNOTS = 48
# The outermost quantiles, in deviations of a normal distribution.
_REACH = 3.0
# So that the distance between two knots stays finite in float32.
_MAX_KNOT = 1e37

_MAX_DEVIATIONS = 10.0
# The fraction of values at each end of a column that does not affect its scale.
_OUTLIERS = 0.001

_INITIAL_SIZE = 1e4
_SUMMARY_DECAY = 0.9999999
_EPSILON = 1e-5
# Sums of its square stay finite in float32.
_MAX_INPUT = 1e14

Values = NDArray[np.float64]


def norm_of(model: ModelTable, width: int) -> nn.Module:
    if model.normalize == "data_norm":
        return DataNorm(width, model.scale_datanorm)
    return Quantiles(width) if model.normalize == "quantile" else Standardize(width)


def fit(state: dict[str, Tensor], sample: NDArray[np.float32]) -> None:
    """Sets the statistics in `state` of each column that has none, from rows of dense inputs.

    A column that was empty or constant so far has none, so one that begins late gets them then.
    """
    buffers = {name.removeprefix(PREFIX): t.numpy() for name, t in state.items() if PREFIX in name}
    for index, column in enumerate(sample.T):
        values = np.sort(column[np.isfinite(column)]).astype(np.float64)
        if len(values) == 0:
            continue
        if "knots" in buffers and not buffers["scores"][index].any():
            buffers["knots"][index], buffers["scores"][index] = _knots_and_scores(values)
        if "scale" in buffers and buffers["scale"][index] == 1:
            buffers["mean"][index], buffers["scale"][index] = _mean_and_scale(values)


class Quantiles(nn.Module):
    """Maps each column to an approximately normal distribution, by linear interpolation.

    Only the order of the values counts, so no tail and no sentinel can crowd the others together.
    """

    knots: Tensor
    scores: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.zeros(width, _KNOTS))
        self.register_buffer("scores", torch.zeros(width, _KNOTS))

    def forward(self, dense: Tensor, weights: Tensor) -> Tensor:
        values = dense.t().contiguous()
        above = torch.searchsorted(self.knots, values).clamp_(1, _KNOTS - 1)
        below = above - 1
        low, high = self.knots.gather(1, below), self.knots.gather(1, above)
        way = ((values - low) / (high - low)).clamp_(0.0, 1.0)
        scores = torch.lerp(self.scores.gather(1, below), self.scores.gather(1, above), way)
        return scores.nan_to_num_(0.0).t().contiguous()


def _knots_and_scores(values: Values) -> tuple[Values, Values]:
    """`values` are sorted. The last knot is repeated to fill the row."""
    normal, distinct = NormalDist(), np.unique(values.clip(-_MAX_KNOT, _MAX_KNOT))
    if len(distinct) == 1:
        return np.zeros(_KNOTS), np.zeros(_KNOTS)
    knots = distinct
    if len(distinct) > _KNOTS - 2:
        shares = np.array([normal.cdf(z) for z in np.linspace(-_REACH, _REACH, _KNOTS // 2)])
        # A common value takes many quantiles. Its neighbours, and those of the distinct values,
        # keep the other values apart.
        chosen = values[(shares * len(values)).astype(int)].clip(-_MAX_KNOT, _MAX_KNOT)
        places, counts = np.unique(np.searchsorted(distinct, chosen), return_counts=True)
        beside = np.add.outer(places[counts > 1], [-1, 1]).ravel().clip(0, len(distinct) - 1)
        places = np.union1d(places, beside)
        evenly = np.linspace(0, len(distinct) - 1, _KNOTS - 2 - len(places)).astype(int)
        knots = distinct[np.union1d(places, evenly)]
    ranks = (np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")) / 2
    scores = [normal.inv_cdf(share) for share in ranks.clip(0.5, len(values) - 0.5) / len(values)]
    # Two outer knots keep values beyond this range distinct, as a later day may have them.
    span = knots[-1] - knots[0]
    knots = np.array([knots[0] - span, *knots, knots[-1] + span])
    ends = np.array([scores[0] - 1, *scores, scores[-1] + 1])
    return np.pad(knots, (0, _KNOTS - len(knots)), "edge"), np.pad(
        ends, (0, _KNOTS - len(ends)), "edge"
    )


class Standardize(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, dense: Tensor, weights: Tensor) -> Tensor:
        scaled = (dense - self.mean).mul_(self.scale)
        return scaled.clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).nan_to_num_(0.0)


def _mean_and_scale(values: Values) -> tuple[float, float]:
    low = np.quantile(values, _OUTLIERS, method="higher")
    high = np.quantile(values, 1 - _OUTLIERS, method="lower")
    if low < high:
        values = values.clip(low, high)
    if (deviation := float(values.std())) <= torch.finfo(torch.float32).tiny:
        return float(values.mean()), 1.0
    # A scale of exactly 1 stands for a column without statistics.
    return float(values.mean()), (1 + 1e-6 * (np.float32(1 / deviation) == 1)) / deviation


class DataNorm(nn.Module):
    """PaddlePaddle's data_norm, by its GPU formulas. Both buffers are [size, sum, square sum].

    A step's increments join the summary in the next step, so that workers can all-reduce them in
    between.
    """

    summary: Tensor
    increments: Tensor

    def __init__(self, width: int, scaling: float | None) -> None:
        super().__init__()
        self.scaling = scaling
        initial = torch.tensor([_INITIAL_SIZE, 0, _INITIAL_SIZE])
        self.register_buffer("summary", initial.unsqueeze(1).repeat(1, width))
        self.register_buffer("increments", torch.zeros(3, width))

    def forward(self, dense: Tensor, weights: Tensor) -> Tensor:
        updated = self.summary * _SUMMARY_DECAY + self.increments
        summary = torch.where(self.increments[0] > 0, updated, self.summary)
        size, total, squares = summary.unbind()
        mean = total / size
        centred = (dense.clamp(-_MAX_INPUT, _MAX_INPUT) - mean).nan_to_num_(0.0)
        if self.training:
            self.summary.copy_(summary)
            self.increments.copy_(self._increments(centred, mean, (weights > 0).float()))
        return centred * (size / squares).sqrt()

    def _increments(self, centred: Tensor, mean: Tensor, is_real: Tensor) -> Tensor:
        rows = is_real.sum()
        shares = is_real / rows.clamp(min=1)
        squares = shares @ centred.square() + _EPSILON
        if self.scaling is not None:
            # The scaled push, (q - rows * e) / rows + rows * e, for q = rows * squares.
            squares = squares + (rows - 1) * self.scaling
        return torch.stack([torch.ones_like(mean), shares @ centred + mean, squares]) * (rows > 0)
