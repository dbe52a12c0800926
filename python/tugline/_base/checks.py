"""Checks one argument of a public function, and returns it in a plain type."""

import math
import os
import re
import reprlib
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from pathlib import Path

import torch

from tugline._base.errors import ConfigError
from tugline._base.source import printable


def whole_number(keyword: str, value: object, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= lowest and (highest is None or number <= highest):
            return number
    span = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
    raise ConfigError(f"{keyword} must be a whole number {span}, not {value!r}")


def int32(keyword: str, value: object) -> int:
    """Checks only that the number fits. C++ checks its real range."""
    return whole_number(keyword, value, -(2**31), 2**31 - 1)


def int64(keyword: str, value: object) -> int:
    return whole_number(keyword, value, -(2**63), 2**63 - 1)


def text(keyword: str, value: object) -> str:
    if isinstance(value, str) and value == printable(value):
        return value
    raise ConfigError(f"{keyword} must be a string, not {value!r}")


def names(keyword: str, values: object) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable | None):
        raise ConfigError(f"{keyword} must be a list of names, not {values!r}")
    return [text(f"each of {keyword}", value) for value in values or ()]


def seconds(keyword: str, value: object) -> float:
    return positive(keyword, value, " of seconds")


def flag(keyword: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise ConfigError(f"{keyword} must be true or false, not {value!r}")


def positive(keyword: str, value: object, unit: str = "") -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= math.inf:
        return float(value)
    raise ConfigError(f"{keyword} must be a positive number{unit}, not {value!r}")


def absolute_path(keyword: str, value: object) -> Path:
    if isinstance(value, str | os.PathLike) and (path := os.fsdecode(value)) and "\0" not in path:
        return Path(path).absolute()
    raise ConfigError(f"{keyword} must be a path, not {reprlib.repr(value)}")


def one_of(keyword: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise ConfigError(f"{keyword} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def gpu_index(name: str, device: object) -> int | None:
    """Returns the GPU's index, or None for the CPU."""
    spelling = str(device).strip().lower() if isinstance(device, str | torch.device) else ""
    if spelling in ("cpu", "cpu:0"):
        return None
    if match := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]{1,2}))?", spelling):
        return int(match[1] or 0)
    raise ConfigError(f'{name} must be "cpu", "cuda" or such as "cuda:1", not {device!r:.60}')
