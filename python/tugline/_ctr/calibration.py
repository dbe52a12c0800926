"""Shifts a model's logits, so that it predicts as many clicks for new rows as there are."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tugline._base.native import core
from tugline._ctr.capture import CALIBRATION

_MAX_SHIFT = 16.0
_BISECTIONS = 30
# About how far off the mean prediction for trained rows is, if each has a key of its own.
_MEMORY_BIAS = 0.15
_NO_BIAS = 0.005
# For a model that has been trained before, the clicks whose rate is as sure as its own.
_CLICKS_OF_AN_EARLIER_MODEL = 400


class UnseenRows(NamedTuple):
    """Rows like the training rows, as the model saw them without having been trained on them."""

    rows: int
    predicted_rate: float


def memory_bias(shares_met_once: Iterable[float]) -> float:
    """Rare keys remember their rows, so the mean prediction for those is off by about this."""
    bias = _MEMORY_BIAS * min(1.0, sum(shares_met_once))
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
    """`rate` is that of all training rows, and `sample`, which is used up, a part of them.

    Matching the mean prediction to a rate needs no labels, whose noise would be far larger.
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
        # The trained rows are biased and the unseen ones few, so each counts by the other's error.
        variance = float((logits.sigmoid() / mean(0)).var(correction=0)) / unseen.rows
        rate *= (mean(0) / unseen.predicted_rate) ** (bias**2 / (bias**2 + variance))
    low, high = -_MAX_SHIFT, _MAX_SHIFT
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if mean(middle) < rate else (low, middle)
    return low


def trust_in(clicks: int) -> float:
    """The share of a shift that a day with so many clicks makes in an earlier model."""
    return clicks / (clicks + _CLICKS_OF_AN_EARLIER_MODEL)
