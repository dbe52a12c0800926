"""Saves a model's weights as Hugging Face's libraries read them."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._storage.weights import adapters
from tugline._storage.weights.configuration import configuration_files, is_pretrained
from tugline._storage.weights.deferred import Deferred
from tugline._storage.weights.folder import write_adapters, write_folder
from tugline._storage.weights.merging import has_adapters, merged
from tugline._storage.weights.module_copies import Swap, on_meta, unwrapped
from tugline._storage.weights.published_keys import as_published


def save_weights(
    model: nn.Module,
    value_of: Callable[[Tensor], Tensor],
    folder: Path,
    dtype: torch.dtype | None,
    trainable_only: bool,
    origin: Path | None,
) -> None:
    """At every moment the folder holds its old weights or the new ones. Its other files stay.

    `origin` is the folder that the model's weights were read from.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}")

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def own_copy(tensor: Tensor) -> Tensor:
        """Returns a copy that peft may modify, wide enough that a merge adds no rounding."""
        value = value_of(tensor).detach()
        wider = max(value.dtype, cast(on_meta(value)).dtype, key=lambda each: each.itemsize)
        return value.to(wider, copy=True)

    inner = unwrapped(model)
    values: dict[int, Deferred] = {}
    if has_adapters(inner):
        if trainable_only:
            _save_adapters(inner, own_copy, cast, folder)
            return
        model, values = merged(inner, own_copy)
    elif is_pretrained(inner) and not trainable_only:
        model = inner

    tensors = {}
    for key, tensor in _tensors_to_save(model, trainable_only).items():
        own = Deferred(on_meta(tensor), partial(own_copy, tensor))
        tensors[key] = values.setdefault(id(tensor), own)
    is_untied = False
    if hasattr(type(model), "get_expanded_tied_weights_keys") and not trainable_only:
        tensors, is_untied = _without_declared_ties(model, tensors)
        tensors = as_published(model, tensors)
    else:
        tensors = _under_first_keys(tensors)
    others = {} if trainable_only else configuration_files(model, dtype, is_untied, origin)
    sizes = {key: cast(tensor.like).nbytes for key, tensor in tensors.items()}
    write_folder(folder, sizes, lambda key: cast(tensors[key].read()), others)


def _save_adapters(model: Any, own_copy: Swap, cast: Swap, folder: Path) -> None:
    places = adapters.adapter_folders(model)
    for name in places:
        base = adapters.base_model_path(model, name)
        if base is not None and os.path.realpath(base) == os.path.realpath(folder):
            raise ConfigError(
                f"{folder} holds the adapter's base model, which the adapter would replace; save "
                "to another folder"
            )

    def tensors_of(name: str) -> dict[str, Tensor]:
        return {k: cast(t) for k, t in adapters.adapter_tensors(model, name, own_copy).items()}

    contents = (
        (place, adapters.adapter_config(model, name), tensors_of(name))
        for name, place in places.items()
    )
    write_adapters(folder, contents)


def _tensors_to_save(model: nn.Module, trainable_only: bool) -> dict[str, Tensor]:
    tensors = {}
    for key, entry in model.state_dict(keep_vars=True).items():
        if isinstance(entry, Tensor):
            if entry.requires_grad or not trainable_only:
                tensors[key] = entry
        elif not trainable_only:
            raise ConfigError(
                f"{key} is a {type(entry).__name__}, and a safetensors file holds only tensors; "
                "save state_dict() with torch.save"
            )
    if not tensors:
        raise ConfigError("the model has no weights to save; none requires grad")
    return tensors


def _under_first_keys(tensors: dict[str, Deferred]) -> dict[str, Deferred]:
    keys = defaultdict(list)
    for key, tensor in tensors.items():
        keys[tensor].append(key)
    return {its_keys[0]: tensor for tensor, its_keys in keys.items()}


def _without_declared_ties(
    model: Any, tensors: dict[str, Deferred]
) -> tuple[dict[str, Deferred], bool]:
    """`from_pretrained` makes only the ties that the config declares, and needs every other key.

    If one of those no longer holds, all keys stay, and the second result is true.
    """
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    ties = {key: source for key, source in declared.items() if {key, source} <= tensors.keys()}
    if any(tensors[key] is not tensors[source] for key, source in ties.items()):
        return tensors, True
    return {key: tensor for key, tensor in tensors.items() if key not in ties}, False
