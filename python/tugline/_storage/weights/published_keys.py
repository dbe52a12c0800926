"""Maps between a transformers model's tensors and those in its files, which may differ.

transformers renames some tensors as it loads, and merges, splits or reorders others. This module
applies its own rules.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.torch_private import TorchDispatchMode, tree_leaves
from tugline._storage.weights.configuration import is_pretrained
from tugline._storage.weights.deferred import Deferred, made_together
from tugline._storage.weights.files import Stored
from tugline._storage.weights.merging import before_adapters
from tugline._storage.weights.module_copies import on_meta, unwrapped


@dataclass(frozen=True)
class Converted:
    """A model's tensor that transformers makes of stored ones."""

    parts: tuple[Stored, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype
    mapped: Callable[[], Tensor]

    def __str__(self) -> str:
        return f"what transformers makes of {self.parts[0]}"


def with_published_keys(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under their file keys. Converted tensors keep the model's keys."""
    published: dict[int, dict[str, None]] = defaultdict(dict)
    for prefix, module in pretrained_models(model):
        own = tensors_of(module)
        likes = {key: on_meta(tensor) for key, tensor in own.items()}
        originals = {id(likes[key]): tensor for key, tensor in own.items()}
        try:
            reverted = _reverted(module, likes)
        except Exception:  # Its rules may not fit a changed model, whose own keys still work.
            continue
        for key, like in reverted.items():
            if id(like) in originals:
                published[id(originals[id(like)])][prefix + key] = None
    return {new: t for key, t in tensors.items() for new in published.get(id(t), [key])}


def as_published(model: Any, tensors: dict[str, Deferred]) -> dict[str, Deferred]:
    """What `save_pretrained` would write for those tensors, in their order."""
    # The saved config has its class's model type, so no rule of another type would be applied.
    if model.config.model_type != type(model.config).model_type:
        return tensors
    likes = {key: on_meta(tensor.like) for key, tensor in tensors.items()}
    with _Provenance(likes) as provenance:
        reverted = _reverted(model, likes)
    by_sources: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for key, like in reverted.items():
        by_sources[provenance.sources_of(like)][key] = like

    def convert(sources: tuple[str, ...]) -> dict[str, Tensor]:
        values = _reverted(model, {key: tensors[key].read() for key in sources}).values()
        # By position, because some rules rename a key only if they have seen another.
        return dict(zip(by_sources[sources], values, strict=True))

    # Some renamings cannot be undone, and `from_pretrained` takes a model's own keys too.
    lost = {key for key, name, *_ in _destinations(model, likes, reverted) if name not in likes}
    places = {key: place for place, key in enumerate(tensors)}
    published: dict[str, Deferred] = {}
    for sources in sorted(by_sources, key=lambda each: places[each[0]]):
        (key, like), *others = by_sources[sources].items()
        if like is likes[sources[0]] and not others:
            published[sources[0] if key in lost else key] = tensors[sources[0]]
        else:
            published |= made_together(by_sources[sources], partial(convert, sources))
    return published


def converted_tensors(model: nn.Module, stored: dict[str, Stored]) -> dict[int, Converted]:
    """By the id of the model's tensor: those that `from_pretrained` would not just copy."""
    found = {}
    for _, module in pretrained_models(model):
        own = tensors_of(module)
        for name, (rule, parts) in _conversions(module, own, stored).items():
            convert = partial(_converted, module, name, rule, parts)
            try:
                likes = convert(lambda s: torch.empty(s.sizes, dtype=s.dtype, device="meta"))
            except (RuntimeError, ValueError, KeyError, IndexError):
                continue  # Parts are missing or misshapen, and the tensor is reported as unfilled.
            for key in likes.keys() & own.keys():
                found[id(own[key])] = Converted(
                    tuple(part for _, part in parts),
                    tuple(likes[key].shape),
                    likes[key].dtype,
                    partial(lambda key, convert: convert(Stored.mapped)[key], key, convert),
                )
    return found


def copied_tensors(model: nn.Module, stored: dict[str, Stored]) -> dict[str, Stored]:
    """By the key in one of transformers' models: what `from_pretrained` would copy there."""
    own = tensors_of(model)
    places = _destinations(model, own, stored)
    return {name: stored[key] for key, name, rule, _ in places if rule is None and name in own}


def _library() -> Any:
    """It is loaded with any model of transformers 5; we never import it ourselves."""
    return sys.modules.get("transformers.core_model_loading")


def _reverted(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    reverted: dict[str, Tensor] = _library().revert_weight_conversion(model, dict(tensors))
    return reverted


def _conversions(
    model: Any, own: dict[str, Tensor], stored: dict[str, Stored]
) -> dict[str, tuple[Any, list[tuple[str, Stored]]]]:
    """By the first key that each makes: the rule, and its inputs with the patterns they match."""
    conversions: dict[str, tuple[Any, list[tuple[str, Stored]]]] = {}
    for key, name, rule, pattern in _destinations(model, own, stored):
        if rule is not None and name in own:
            conversions.setdefault(name, (rule, []))[1].append((pattern, stored[key]))
    return conversions


def _destinations(
    model: Any, own: dict[str, Tensor], keys: Iterable[str]
) -> Iterator[tuple[str, str, Any, str]]:
    """Each stored key, the key that `from_pretrained` gives it, and any rule that converts it."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    library, rules = _library(), get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for key in sorted(keys, key=library.dot_natural_key):
        name, pattern = library.rename_source_key(
            key, renamings, converters, model.base_model_prefix, own
        )
        if name not in own and key in own:
            name, pattern = key, None
        yield key, name, by_pattern.get(pattern), pattern


def _converted(
    model: Any,
    name: str,
    rule: Any,
    parts: list[tuple[str, Stored]],
    read: Callable[[Stored], Tensor],
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)
    for pattern, part in parts:
        rule.add_tensor(name, part.key, pattern, read(part))
    made = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {k: t for k, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def pretrained_models(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, without the wrappers inside them, of which the rules know nothing."""

    def search(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if is_pretrained(module):
            yield prefix, before_adapters(unwrapped(module))
        else:
            for name, child in module.named_children():
                yield from search(f"{prefix}{name}.", child)

    return iter(()) if _library() is None else search("", model)


class _Provenance(TorchDispatchMode):
    """Follows which of some named tensors each result is computed from."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By id, with the tensor held so that no id is used twice.
        self._sources = {id(tensor): (tensor, {key}) for key, tensor in named.items()}

    def sources_of(self, *values: object) -> tuple[str, ...]:
        known = (self._sources[id(value)][1] for value in values if id(value) in self._sources)
        return tuple(sorted(set().union(*known)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        sources = set(self.sources_of(*tree_leaves((args, kwargs))))
        for result in tree_leaves(results):
            if isinstance(result, Tensor):
                self._sources[id(result)] = result, sources
        return results
