"""Pairs a model's keys with those of a file that was saved under other wrappers.

A wrapper adds parts to a dotted key, before it or inside it, and removes none. So a stored key fits
a model's key if its parts occur there in order, and it goes to the one that adds the fewest.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from tugline._base.errors import ConfigError

# What a norm's parameters are called in files that were converted from TensorFlow.
_SYNONYMS = {"gamma": "weight", "beta": "bias"}


def fitting_keys(model_keys: Collection[str], stored_keys: Collection[str]) -> dict[str, list[str]]:
    """The stored keys that fit each model key best. More than one is a tie."""
    keys_with_part = defaultdict(set)
    for key in model_keys:
        for part in _parts(key):
            keys_with_part[part].add(key)

    # If nothing fits, it is the file that has a wrapper; its prefixes go, one part at a time.
    for depth in range(max((key.count(".") for key in stored_keys), default=0) + 1):
        by_prefix = defaultdict(list)
        for key in stored_keys:
            if key.count(".") >= depth:
                by_prefix[".".join(key.split(".")[:depth])].append(key)
        fits = {prefix: _fit(keys, depth, keys_with_part) for prefix, keys in by_prefix.items()}
        most = max(map(len, fits.values()), default=0)
        best = [prefix for prefix in fits if most > 0 and len(fits[prefix]) == most]
        if len(best) > 1:
            raise ConfigError(
                f"the weights are ambiguous: those under {best[0]!r} and under {best[1]!r} fit the "
                "model equally well; save a file with only one of them"
            )
        if best:
            return fits[best[0]]
    return {}


def _fit(
    stored_keys: Iterable[str], depth: int, keys_with_part: dict[str, set[str]]
) -> dict[str, list[str]]:
    candidates: dict[str, dict[str, float]] = defaultdict(dict)
    for stored in stored_keys:
        parts = _parts(stored)[depth:]
        distances = {
            # Half a part for a synonym, so that the same name goes first.
            key: len(_parts(key)) - len(parts) + (_last(key) != _last(stored)) / 2
            for key in set.intersection(*(keys_with_part[part] for part in parts))
            if _wraps(_parts(key), parts)
        }
        for key in _nearest(distances):
            candidates[key][stored] = distances[key]
    return {key: _nearest(distances) for key, distances in candidates.items()}


def _nearest(distances: dict[str, float]) -> list[str]:
    least = min(distances.values(), default=0)
    return sorted(key for key, distance in distances.items() if distance == least)


def _wraps(outer: list[str], inner: list[str]) -> bool:
    if outer[-1] != inner[-1]:
        return False
    wanted = inner.copy()
    for part in reversed(outer):
        if wanted and part == wanted[-1]:
            wanted.pop()
        elif wanted and part.isdigit():
            return False  # A number inside a key tells layers apart.
    return not wanted


def _parts(key: str) -> list[str]:
    *modules, name = key.split(".")
    return [*modules, _SYNONYMS.get(name, name)]


def _last(key: str) -> str:
    return key.rpartition(".")[2]
