"""Initialises peft's new adapters, by having peft add them again to a copy that has values."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._storage.weights.construction import adapter_origin
from tugline._storage.weights.lazy_copy import LazyCopy
from tugline._storage.weights.merging import (
    base_of,
    before_adapters,
    has_adapters,
    trainable_copies,
)
from tugline._storage.weights.module_copies import Swap, named_tensors, unwrapped


def adapted_models(model: nn.Module) -> Iterator[Any]:
    """The outermost modules that peft has wrapped, or has injected adapters into."""
    if has_adapters(model):
        yield model
    else:
        for child in model.children():
            yield from adapted_models(child)


@contextmanager
def drawing_as_peft_did(model: nn.Module) -> Iterator[None]:
    """Repeats the random numbers that peft drew, and then dropped by a move to the meta device."""
    origins = (adapter_origin(base_of(each)) for each in adapted_models(unwrapped(model)))
    origin = next(filter(None, origins), None)
    if origin is None or torch.equal(origin.generator_state, torch.get_rng_state()):
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(origin.generator_state)
        yield


def new_adapter_values(
    adapted: Any, unfilled: set[int], stored: set[int], value_of: Swap
) -> list[tuple[Tensor, Tensor]]:
    """Each unfilled tensor that peft makes, and each base weight that it rewrites, with its value.

    It is empty if the base model lacks values, or if the files hold a part of an adapter.
    """
    plain = before_adapters(base_of(adapted))
    base = {id(tensor): tensor for tensor in named_tensors(plain).values()}
    own = _with_loose_tensors(adapted)
    added = {key: tensor for key, tensor in own.items() if id(tensor) not in base}
    if unfilled.isdisjoint(map(id, added.values())) or not unfilled.isdisjoint(base):
        return []
    copies = {id(each) for each, _ in trainable_copies(adapted)}
    for name in adapted.peft_config:
        its_own = {id(t) for key, t in added.items() if name in key.split(".")} - copies
        if its_own & unfilled:
            if its_own & stored:
                return []
            _check_is_new(adapted, name)

    lazy = LazyCopy(plain, value_of)
    # The user has had peft's warnings already.
    with lazy.running(), warnings.catch_warnings(action="ignore"):
        try:
            made = _with_loose_tensors(_adapt_like(adapted, lazy.model))
        except Exception as error:
            first = next(key for key, tensor in added.items() if id(tensor) in unfilled)
            raise ConfigError(
                f"{first} is on the meta device, and peft could not initialise it again: {error}"
            ) from error
        pairs = {k: (t, made[k]) for k, t in own.items() if k in made and made[k].shape == t.shape}
        _check_ties({key: pair for key, pair in pairs.items() if key in added})

        def needs(tensor: Tensor, value: Tensor) -> bool:
            if id(tensor) in base:
                return isinstance(tensor, nn.Parameter) and not lazy.is_unchanged(value, tensor)
            # A stage reads a copy of a stored module from the files.
            return id(tensor) not in stored

        return [(t, lazy.kept(v)) for t, v in pairs.values() if t.is_meta and needs(t, v)]


def _check_ties(pairs: dict[str, tuple[Tensor, Tensor]]) -> None:
    first_keys: dict[int, str] = {}
    for key, (tensor, made) in pairs.items():
        first = first_keys.setdefault(id(made), key)
        if pairs[first][0] is not tensor and isinstance(tensor, nn.Parameter):
            raise ConfigError(
                f"peft ties {key} to {first}, and the model has lost that tie, as it does under "
                'init_empty_weights; build it under torch.device("meta")'
            )


def _check_is_new(adapted: Any, name: str) -> None:
    config, origin = adapted.peft_config[name], adapter_origin(base_of(adapted))
    if config.inference_mode or (origin is not None and origin.is_loaded):
        raise ConfigError(
            f"the adapter {name!r} was loaded onto the meta device, which dropped its values; load "
            "them again with load_state_dict(..., assign=True), or merge them into the weights"
        )
    if getattr(config, "layer_replication", None):
        raise ConfigError(
            f"the adapter {name!r} has layer_replication, so the stored layers have other numbers "
            "than the model's; load that model with from_pretrained"
        )


def _adapt_like(adapted: Any, model: Any) -> nn.Module:
    import peft
    from peft.tuners.tuners_utils import BaseTuner

    vars(model).pop("peft_config", None)
    (name, config), *others = copy.deepcopy(adapted.peft_config).items()
    if isinstance(adapted, peft.PeftModel | peft.PeftMixedModel):
        model = type(adapted)(model, config, name)
        for name, config in others:
            model.add_adapter(name, config)
    elif isinstance(adapted, BaseTuner):
        model = type(adapted)(model, config, name)
    else:
        for each_name, each in [(name, config), *others]:
            peft.inject_adapter_in_model(each, model, each_name)
    result: nn.Module = model
    return result


def _with_loose_tensors(model: nn.Module) -> dict[str, Tensor]:
    """peft also keeps tensors in plain attributes and dicts, such as a prompt's token numbers."""
    named = named_tensors(model)
    registered = set(map(id, named.values()))
    for path, module in model.named_modules():
        if type(module).__module__.startswith("peft."):
            for name, held in vars(module).items():
                for key, each in held.items() if isinstance(held, dict) else [("", held)]:
                    if isinstance(each, Tensor) and id(each) not in registered:
                        named[f"{path}.{name}.{key}"] = each
    return named
