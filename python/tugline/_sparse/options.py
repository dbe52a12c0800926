"""Checks a sparse table's keywords, and makes the `TableOptions` of messages/table.proto."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from tugline._base import checks
from tugline._base.errors import ConfigError, suggestion

OPTIMIZERS = ("sgd", "adagrad", "adam", "show_click")
MAX_DIM = 1 << 16
MAX_SHARDS = 1024

_LARGEST = float(np.finfo(np.float32).max)
_COMMON = {"optimizer": "adagrad", "lr": 0.05, "seed": 0, "delete_after_unseen_days": 30}
_PLAIN = _COMMON | {"initial_range": 0.01}
_SHOW_CLICK = _COMMON | {"initial_range": 1e-4, "decay": 0.98, "delete_threshold": 0.8}


def table_keywords(dim: object, given: Mapping[str, object]) -> dict[str, Any]:
    """Returns all keywords that apply to the optimiser, checked. None means the default."""
    given = {keyword: value for keyword, value in given.items() if value is not None}
    optimizer = checks.one_of("optimizer", given.get("optimizer", "adagrad"), OPTIMIZERS)
    defaults = _SHOW_CLICK if optimizer == "show_click" else _PLAIN
    for keyword in sorted(given.keys() - defaults.keys()):
        if keyword in _SHOW_CLICK:
            raise ConfigError(
                f"{keyword} needs the counters of optimizer 'show_click'; with {optimizer!r}, rows "
                "are evicted by delete_after_unseen_days alone"
            )
        raise ConfigError(f"a table has no keyword {keyword!r}{suggestion(keyword, defaults)}")
    values = defaults | given
    days = "delete_after_unseen_days"
    checked: dict[str, Any] = {
        "dim": checks.whole_number("dim", dim, 1, MAX_DIM),
        "optimizer": optimizer,
        "seed": checks.whole_number("seed", values["seed"], 0, 2**64 - 1),
        days: checks.whole_number(days, values[days], 0, 2**31 - 2),
    }
    return checked | {k: _amount(k, value) for k, value in values.items() if k not in checked}


def table_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {**keywords, "optimizer": keywords["optimizer"].upper()}


def _amount(keyword: str, value: object) -> float:
    highest, span = (1, "from 0 to 1") if keyword == "decay" else (_LARGEST, "of at least 0")
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and not value < 0
        and value <= highest
    ):
        return float(value)
    raise ConfigError(f"{keyword} must be a finite number {span}, not {value!r}")
