"""Ties a model's weights as `from_pretrained` would, given what the files hold.

`init_empty_weights` breaks every tie. And transformers unties weights that are stored with
different values, which some published models rely on.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._base.torch_private import children_of, uncompiled
from tugline._storage.weights.files import Stored
from tugline._storage.weights.published_keys import tensors_of

# The children in which the wrappers of peft keep what they wrap.
_WRAPPED = ("original_module", "token_adapter", "base_layer")

ParamGroups = list[dict[str, Any]]


def settle_ties(
    model: nn.Module, plain: Any, copied: dict[str, Stored], groups: ParamGroups | None
) -> list[tuple[Tensor, Tensor]]:
    """Changes the model and the optimiser's groups. `plain` is the model without its wrappers.

    Returns each parameter that has left the model, and the one in its place.
    """
    own = tensors_of(plain)
    replaced: dict[int, tuple[Tensor, Tensor]] = {}
    for key, source_key in plain.get_expanded_tied_weights_keys(all_submodels=True).items():
        target, source = own.get(key), own.get(source_key)
        if not (_is_empty(target) and _is_empty(source)):
            continue
        assert target is not None
        assert source is not None
        _, source = replaced.get(id(source), (None, source))
        is_stored_twice = {key, source_key} <= copied.keys()
        differs = is_stored_twice and not _are_equal(copied[key], copied[source_key])
        if differs and target is source:
            if groups is None and source.requires_grad:
                raise ConfigError(
                    f"{key} is tied to {source_key}, but {copied[key]} has other values; give it "
                    "a parameter of its own before you make the optimizer"
                )
            new = nn.Parameter(torch.empty_like(source), source.requires_grad)
            _put(model, key, new)
            _add_beside(source, new, key, groups or [])
        elif not differs and target is not source and target.shape == source.shape:
            if target.requires_grad != source.requires_grad:
                raise ConfigError(
                    f"the config ties {key} to {source_key}, and only one of them is frozen; call "
                    "the model's tie_weights() before you freeze any"
                )
            _put(model, key, source)
            _add_beside(target, source, source_key, groups or [])
            _remove(target, groups or [])
            replaced[id(target)] = target, source
    return list(replaced.values())


def _is_empty(tensor: Tensor | None) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_meta


def _are_equal(first: Stored, second: Stored) -> bool:
    return first.sizes == second.sizes and torch.equal(first.mapped(), second.mapped())


def _put(model: nn.Module, key: str, parameter: Tensor) -> None:
    *path, name = key.split(".")
    for part in path:
        model = _innermost(model.get_submodule(part))
    setattr(model, name, parameter)


def _innermost(module: nn.Module) -> nn.Module:
    wrapped = (children_of(module).get(name) for name in _WRAPPED)
    inner = next((each for each in wrapped if each is not None), uncompiled(module))
    return module if inner is None else _innermost(inner)


def _add_beside(member: Tensor, new: Tensor, name: str, groups: ParamGroups) -> None:
    group_of = {id(parameter): group for group in groups for parameter in group["params"]}
    if id(member) in group_of and id(new) not in group_of:
        group_of[id(member)]["params"].append(new)
        group_of[id(member)].get("param_names", []).append(name)


def _remove(parameter: Tensor, groups: ParamGroups) -> None:
    for group in groups:
        for place in [i for i, each in enumerate(group["params"]) if each is parameter]:
            del group["params"][place]
            del group.get("param_names", [])[place : place + 1]
