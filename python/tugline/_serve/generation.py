"""Checks the keywords of `DistModel.generate` that choose each token."""

import math
import secrets
from collections.abc import Mapping
from numbers import Real
from typing import Any

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._train.options import MAX_SEED

MAX_LOGPROBS = 1024


def count(keyword: str, value: object) -> int:
    return checks.whole_number(keyword, value, 1, 2**62)


def randomness(temperature: object, top_k: object, top_p: object, seed: object) -> dict[str, Any]:
    """Returns fields of the `Sampling` of messages/serving.proto, as the next function does."""
    if temperature == 0 or all(each is None for each in (temperature, top_k, top_p, seed)):
        return {"temperature": 0.0}
    seed = secrets.randbits(64) if seed is None else seed
    return {
        "temperature": 1.0 if temperature is None else checks.positive("temperature", temperature),
        "top_k": 0 if top_k is None else count("top_k", top_k),
        "top_p": 1.0 if top_p is None else checks.positive("top_p", top_p),
        "seed": checks.whole_number("seed", seed, 0, MAX_SEED),
    }


def penalties(
    presence: object, frequency: object, repetition: object, bias: object
) -> dict[str, Any]:
    bias = {} if bias is None else bias
    if not isinstance(bias, Mapping):
        raise ConfigError(f"logit_bias must be a dict from token ids to numbers, not {bias!r:.60}")
    factor = 1.0 if repetition is None else checks.positive("repetition_penalty", repetition)
    return {
        "presence_penalty": _finite("presence_penalty", presence),
        "frequency_penalty": _finite("frequency_penalty", frequency),
        "repetition_penalty": 0.0 if factor == 1 else factor,
        "biased_tokens": [checks.whole_number("a token of logit_bias", t, 0, 2**62) for t in bias],
        "biases": [
            -math.inf if each == -math.inf else _finite("a bias of logit_bias", each)
            for each in bias.values()
        ],
    }


def _finite(what: str, value: object) -> float:
    if value is None:
        return 0.0
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) < 1e30:
        raise ConfigError(f"{what} must be a finite number, not {value!r:.60}")
    return float(value)
