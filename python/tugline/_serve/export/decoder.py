"""Captures one decode step, for a model that takes and returns a KV cache."""

import copy
import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import CaptureError, Error
from tugline._capture.blocks import Message
from tugline._serve.export.check import agree, run_trace
from tugline._serve.export.model import Forward, Tensors
from tugline._serve.export.trace import Trace, trace

# transformers has used both names.
_CACHE_NAMES = ("past_key_values", "cache")
_LEFT_OUT = ("attention_mask", "position_ids")
# How many tokens are cached, and how many are new, in the example.
_PAST, _NEW = 3, 2
# The new tokens of each step, in the sequences that are checked.
_CHECKED_STEPS = ((1, 1, 1, 3, 1), (4, 1))
_NO_LIMIT = 1 << 30
_MAX_DEPTH = 8


def decoder_of(forward: Forward, exported: Message) -> tuple[Message, Trace] | None:
    """Returns the `Decoder` of messages/export.proto, or warns why the cache cannot be used."""
    names = [name for name in forward.example if name not in _LEFT_OUT]
    parameters = inspect.signature(forward.model.forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
    if cache_name is None or len(names) != 1:
        return None
    ids = forward.example[names[0]]
    if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        return None
    model = _LanguageModel(forward, names[0], cache_name)
    try:
        logits, cache = model.run(ids[:1, [0] * _PAST].long())
        if not isinstance(logits, Tensor) or logits.dim() != 3 or cache is None:
            return None
        generator = torch.Generator().manual_seed(0)
        length = max(map(sum, _CHECKED_STEPS))
        tokens = torch.randint(logits.shape[2], (1, length), generator=generator)
        return _capture(model, tokens, _longest_sequence(exported))
    except Error as error:
        forward.warnings.append(f"the export will generate without a key-value cache: {error}")
        return None


class _LanguageModel:
    def __init__(self, forward: Forward, ids_name: str, cache_name: str) -> None:
        self.forward = forward
        self._ids_name = ids_name
        self._cache_name = cache_name
        self._parameters = inspect.signature(forward.model.forward).parameters

    def __call__(self, ids: Tensor, cache: object = None) -> tuple[Any, Any]:
        """Returns the logits and the cache. With a cache, the last token's logits are enough."""
        wanted = {"use_cache": True, "logits_to_keep": int(cache is not None)}
        known = self._parameters.keys() | self.forward.baked.keys()
        options = self.forward.baked | {k: v for k, v in wanted.items() if k in known}
        result = self.forward.model(**options | {self._ids_name: ids, self._cache_name: cache})
        if isinstance(result, Mapping):
            return result.get("logits"), result.get(self._cache_name)
        if type(result) in (tuple, list) and len(result) > 1:
            return result[0], result[1]
        return getattr(result, "logits", None), getattr(result, self._cache_name, None)

    def run(self, ids: Tensor) -> tuple[Any, Any]:
        return self.forward.eagerly(lambda: self(ids))


def _longest_sequence(exported: Message) -> int:
    """Returns the longest sequence that any variant accepts."""
    limits = [
        next((r.get("most") for r in variant["ranges"] if r["free"] == "sequence"), None)
        for variant in exported["variants"]
    ]
    return max(limit or _NO_LIMIT for limit in limits)


def _capture(model: _LanguageModel, tokens: Tensor, longest: int) -> tuple[Message, Trace]:
    cache = model.run(tokens[:, :_PAST])[1]
    leaves = _leaves(cache)
    growing, counters = _what_grows(leaves, _leaves(model.run(tokens[:, : _PAST + 1])[1]))

    def step(feeds: Tensors) -> Tensors:
        swaps = feeds | dict.fromkeys(counters, feeds["past"].shape[1])
        logits, grown = model(feeds["new"], _copy(cache, "cache", swaps.get))
        after = _leaves(grown)
        return {"logits": logits[:, -1]} | {path: after[path] for path in growing}

    inputs = {"past": tokens[:, :_PAST], "new": tokens[:, _PAST : _PAST + _NEW]}
    inputs |= {path: leaves[path] for path in growing}
    names = {("past", 1): "past", ("new", 1): "new"} | dict.fromkeys(growing.items(), "past")
    traced = trace(model.forward, step, inputs, names)
    if traced.constraints.specialised:
        raise CaptureError("the model takes a length as a Python number, as len() does")
    if traced.reads:
        raise CaptureError(f"the model reads a value in Python at {traced.reads[0]}")
    max_length = _max_length(traced, longest)
    empty = [leaves[path].narrow(dim, 0, 0).contiguous() for path, dim in growing.items()]
    _check(model, traced, tokens[:, : max_length or None], empty)
    decoder = {"program": traced.program, "growing_dims": list(growing.values())}
    return decoder | {"max_length": max_length}, traced


def _what_grows(short: dict[str, Any], long: dict[str, Any]) -> tuple[dict[str, int], list[str]]:
    """Compares two caches, and returns the dimensions and the numbers that count the tokens."""
    growing, counters = {}, []
    if short.keys() != long.keys():
        raise CaptureError("the cache has other parts for another length")
    for path, value in short.items():
        other = long[path]
        if isinstance(value, Tensor):
            pairs = list(zip(value.shape, other.shape, strict=False))
            changed = [pair for pair in pairs if pair[0] != pair[1]]
            if changed == [(_PAST, _PAST + 1)]:
                growing[path] = pairs.index(changed[0])
            elif not torch.equal(value, other):
                raise CaptureError(f"{path} does not grow with the tokens")
        elif (value, other) == (_PAST, _PAST + 1):
            counters.append(path)
        elif value != other:
            raise CaptureError(f"{path} changes with the tokens, and is not their number")
    if not growing:
        raise CaptureError("no tensor was found in the cache")
    return growing, counters


def _max_length(traced: Trace, longest: int) -> int:
    """A cache must not make generation end earlier than it would without one."""
    bounds, allow = traced.constraints.bounds, traced.constraints.allow
    for point in ({"past": longest - 2, "new": 2}, {"past": 2, "new": longest - 2}):
        is_within = all(point[k] <= (most or longest) for k, (_, most) in bounds.items())
        if not (is_within and allow(point)):
            raise CaptureError("it works in another way for long sequences, as a window does")
    return 0 if longest == _NO_LIMIT else longest


def _check(model: _LanguageModel, traced: Trace, tokens: Tensor, empty: list[Tensor]) -> None:
    expected = model.run(tokens)[0]
    for steps in _CHECKED_STEPS:
        cache, past = empty, 0
        for new in steps:
            if past + new > tokens.shape[1]:
                break
            feeds = [tokens[:, :past].clone(), tokens[:, past : past + new].clone(), *cache]
            logits, *cache = run_trace(traced, model.forward.weights, feeds)
            past += new
            if not agree(traced, logits, expected[:, past - 1]):
                raise CaptureError(f"with it, the logits after {past} tokens are not the model's")


def _leaves(cache: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _copy(cache, "cache", found.setdefault)
    return found


def _copy(value: Any, path: str, swap: Callable[[str, Any], Any], depth: int = 0) -> Any:
    """Copies containers and objects, with `swap(path, leaf)` for each tensor and number."""
    if isinstance(value, Tensor | int | float):
        return swap(path, value)
    if depth > _MAX_DEPTH or callable(value) or isinstance(value, ModuleType | Enum):
        return value

    def inner(key: object, item: Any) -> Any:
        return _copy(item, f"{path}.{key}", swap, depth + 1)

    if isinstance(value, tuple | list):
        items = [inner(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return value
    clone = copy.copy(value)
    table = clone if isinstance(clone, dict) else vars(clone)
    for key, item in list(table.items()):
        table[key] = inner(key, item)
    return clone
