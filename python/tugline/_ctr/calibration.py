"""Calibrates a model: shifts its logits so that it predicts the true click rate on new rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tugline._base.native import core
from tugline._ctr.capture import CALIBRATION

_MAX_SHIFT = 16.0
_BISECTIONS = 30
# The approximate relative bias of the mean prediction on training rows that each have a unique key.
_MEMORIZATION_BIAS = 0.15
_NO_BIAS = 0.005
# A warm-started model's own calibration counts as much as this many clicks.
_CLICKS_OF_AN_EARLIER_MODEL = 400


class UnseenRows(NamedTuple):
    """The count and mean prediction of rows that the model had not been trained on."""

    rows: int
    predicted_rate: float


def memorization_bias(singleton_rates: Iterable[float]) -> float:
    """Estimates the bias of the mean prediction on training rows, which rare keys memorise."""
    bias = _MEMORIZATION_BIAS * min(1.0, sum(singleton_rates))
    return bias if bias > _NO_BIAS else 0.0


def set_shift(trainer: core.Trainer, shift: float) -> None:
    trainer.store([CALIBRATION], [torch.tensor([shift])])


def shift_for(
    trainer: core.Trainer,
    sample: core.Examples,
    bias: float,
    rate: float,
    unseen: UnseenRows | None,
) -> float:
    """Returns the shift that makes the mean prediction match the click rate.

    `rate` is the click rate of all training rows, and `sample`, which is consumed, is a sample of
    them. Matching the mean to a rate needs no labels, whose noise would be far larger.
    """
    if not 0 < rate < 1:
        return 0.0
    weights = torch.from_numpy(sample.weights if len(sample.weights) else np.ones(len(sample)))
    if not weights.any():
        return 0.0
    parts: list[Tensor] = []
    trainer.predict(core.ExampleSource(iter([sample])), lambda done: parts.append(done.outputs[0]))
    logits, shares = torch.cat(parts).double(), weights.double() / weights.double().sum()

    def mean(shift: float) -> float:
        return float(((logits + shift).sigmoid() * shares).sum())

    if unseen and unseen.predicted_rate > 0 and mean(0) > 0 and bias > 0:
        # Trained rows are biased and unseen ones are few, so weigh each by the other's error.
        variance = float((logits.sigmoid() / mean(0)).var(correction=0)) / unseen.rows
        rate *= (mean(0) / unseen.predicted_rate) ** (bias**2 / (bias**2 + variance))
    low, high = -_MAX_SHIFT, _MAX_SHIFT
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if mean(middle) < rate else (low, middle)
    return low


def shift_weight(clicks: int) -> float:
    """Returns the fraction of the shift to apply after a warm start with so many clicks."""
    return clicks / (clicks + _CLICKS_OF_AN_EARLIER_MODEL)
