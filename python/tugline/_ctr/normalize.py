"""Brings dense inputs, which may be missing or huge, to a scale that a model can learn from."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

_MAX_DEVIATIONS = 10.0
# At each end of a column, the share of values that may not set its scale.
_OUTLIERS = 0.001

_INITIAL_SIZE = 1e4
_SUMMARY_DECAY = 0.9999999
_EPSILON = 1e-5
# Sums of its square stay finite in float32.
_MAX_INPUT = 1e14


class Standardize(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, sample: ArrayLike) -> None:
        for index, column in enumerate(np.asarray(sample, dtype=np.float64).T):
            values = column[np.isfinite(column)]
            if len(values) == 0:
                continue
            low = np.quantile(values, _OUTLIERS, method="higher")
            high = np.quantile(values, 1 - _OUTLIERS, method="lower")
            if low < high:
                values = values.clip(low, high)
            self.mean[index] = float(values.mean())
            if (deviation := float(values.std())) > torch.finfo(torch.float32).tiny:
                self.scale[index] = 1 / deviation

    def forward(self, dense: Tensor, weights: Tensor) -> Tensor:
        scaled = (dense - self.mean).mul_(self.scale)
        return scaled.clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).nan_to_num_(0.0)


class DataNorm(nn.Module):
    """PaddlePaddle's data_norm, by its GPU formulas. Both buffers are [size, sum, square sum].

    A step's increments join the summary in the next step, so that workers can sum them between.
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
