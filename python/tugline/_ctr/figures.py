"""The metrics of a click-through job, for its report and for the terminal."""

import math
from typing import Any

from tugline._base.native import core
from tugline._data.schema import Reader

Figures = dict[str, Any]

_SCORES = "auc", "log_loss", "predicted_rate", "actual_rate"
NO_FIGURES: Figures = dict.fromkeys(_SCORES) | {"examples": 0, "skipped_rows": 0}


def figures_of(scores: core.Scores, reader: Reader | None = None) -> Figures:
    figures = {n: v if math.isfinite(v := getattr(scores, n)) else None for n in _SCORES}
    skipped = {} if reader is None else {"skipped_rows": reader.skipped}
    return {"examples": scores.examples, **figures, **skipped}


def format_metrics(figures: Figures) -> str:
    known = {name: math.nan if value is None else value for name, value in figures.items()}
    has_one_class = known["actual_rate"] in (0, 1)
    auc = "none (all labels are the same)" if has_one_class else f"{known['auc']:.4f}"
    return (
        f"AUC {auc}, log loss {known['log_loss']:.4f}, click rate "
        f"{known['predicted_rate']:.2%} predicted and {known['actual_rate']:.2%} actual"
    )


def format_skipped(reader: Reader) -> str:
    return f"skipped {counted(reader.skipped, 'bad row')}, first {reader.first_skipped}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
