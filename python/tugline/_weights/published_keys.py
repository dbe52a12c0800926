"""Asks transformers for the keys of its files, which for some models are not those of the code."""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn


def with_published_keys(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors. Those that the library does more to than rename keep their own keys."""
    # Loaded with any of its models; we never import it ourselves.
    revert = getattr(
        sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None
    )
    if revert is None:
        return tensors
    published: dict[str, str] = {}
    for prefix, module in _pretrained_models("", model):
        stand_ins = {
            key.removeprefix(prefix): torch.empty_like(tensor, device="meta")
            for key, tensor in tensors.items()
            if key.startswith(prefix)
        }
        own_keys = {id(stand_in): prefix + key for key, stand_in in stand_ins.items()}
        try:
            reverted = revert(module, dict(stand_ins))
        except Exception:  # Its rules know nothing of wrappers; the model's own keys still stand.
            continue
        published |= {own_keys[id(t)]: prefix + k for k, t in reverted.items() if id(t) in own_keys}
    return {published.get(key, key): tensor for key, tensor in tensors.items()}


def _pretrained_models(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones."""
    if hasattr(type(module), "base_model_prefix"):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _pretrained_models(f"{prefix}{name}.", child)
