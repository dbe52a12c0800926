"""A peft model as the plain model that computes the same. peft merges copies of its layers."""

import sys
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._storage.weights.deferred import Deferred, made_together
from tugline._storage.weights.module_copies import Swap, on_meta, with_modules, with_tensors


class UnmergeableError(ConfigError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the adapter cannot be merged into the model's weights: {reason}. Save it by itself "
            "with trainable_only=True, and open that with peft.PeftModel.from_pretrained"
        )


def has_adapters(model: nn.Module) -> bool:
    """Whether peft has wrapped this very module, or has injected adapters into it."""
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def base_of(model: Any) -> Any:
    """The model inside peft's wrappers, which still has the adapters' layers."""
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    if isinstance(model, PeftModel):
        return model.get_base_model()
    if isinstance(model, PeftMixedModel):
        return model.base_model.model
    return model.model if isinstance(model, BaseTuner) else model


def without_adapters(model: nn.Module) -> Any:
    """Returns the model with peft's layers replaced by their originals. It shares the tensors."""
    if "peft" not in sys.modules:
        return model

    def original(module: nn.Module) -> nn.Module | None:
        return _unloaded(module, lambda t: t, merge=False) if _is_adapted(module) else None

    return with_modules(model, original)


def before_adapters(model: nn.Module) -> Any:
    """As `without_adapters`, but with the originals of the modules that peft has copied."""
    if "peft" not in sys.modules:
        return model
    from peft.utils.other import ModulesToSaveWrapper

    def original(module: nn.Module) -> nn.Module | None:
        return module.original_module if isinstance(module, ModulesToSaveWrapper) else None

    return without_adapters(with_modules(model, original))


def trainable_copies(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that `modules_to_save` has copied, and its original."""
    if "peft" not in sys.modules:
        return
    from peft.utils.other import ModulesToSaveWrapper

    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            originals = module.original_module.state_dict(keep_vars=True)
            for copy in module.modules_to_save.values():
                for key, tensor in copy.state_dict(keep_vars=True).items():
                    yield tensor, originals[key]


def merged(model: nn.Module, value_of: Swap) -> tuple[nn.Module, dict[int, Deferred]]:
    """The plain model, and by id the values of those of its tensors that an adapter changes.

    Each adapted layer has tensors of its own there. So an adapter on one use of a tied weight
    changes only that use, as it does in the model.
    """
    for config in model.peft_config.values():  # type: ignore[operator]
        if config.is_prompt_learning:
            raise UnmergeableError(f"{config.peft_type.value} adds tokens, and changes no weight")
    base = base_of(model)
    names = {id(module): name for name, module in base.named_modules()}
    values: dict[int, Deferred] = {}

    def plain(layer: nn.Module) -> nn.Module | None:
        if not _is_adapted(layer):
            return None
        # Accelerate's hooks replace it too, and compute the same.
        if "forward" in vars(layer) and not hasattr(layer, "_hf_hook"):
            raise UnmergeableError(f"the forward of {names[id(layer)]} has been replaced")
        result = _unloaded(layer, on_meta, merge=False)
        likes = result.state_dict(keep_vars=True)
        make = partial(_merged_state, names[id(layer)], layer, likes, value_of)
        values.update({id(each.like): each for each in made_together(likes, make).values()})
        return result

    result: nn.Module = with_modules(base, plain)
    for name, module in result.named_modules():
        if type(module).__module__.startswith("peft."):
            raise UnmergeableError(f"peft has no merge for {name}, a {type(module).__name__}")
    return result, values


def _merged_state(
    name: str, layer: nn.Module, likes: dict[str, Tensor], value_of: Swap
) -> dict[str, Tensor]:
    try:
        # peft warns of layers that are merged already, which is no fault here.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            state = _unloaded(layer, value_of, merge=not layer.disable_adapters).state_dict()
    except (NotImplementedError, ValueError, RuntimeError, TypeError) as error:
        reason = str(error).rstrip(".") or "it has no merge"
        raise UnmergeableError(f"of {name}, peft says: {reason}") from error
    if {k: t.shape for k, t in state.items()} != {k: t.shape for k, t in likes.items()}:
        raise UnmergeableError(f"{name} would get tensors that the plain model lacks")
    return state


def _is_adapted(module: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _unloaded(layer: nn.Module, swap: Swap, merge: bool) -> nn.Module:
    """What `merge_and_unload` or `unload` puts in the place of a copy of the layer."""

    def unload(module: Any) -> nn.Module | None:
        if not _is_adapted(module):
            return None
        if hasattr(type(module), "unload_and_optionally_merge_module"):
            inner = module.unload_and_optionally_merge_module(merge, False, None)
        else:
            if merge:
                module.merge()
            inner = module.base_layer
        result: nn.Module = with_modules(inner, unload)
        return result

    result: nn.Module = with_modules(with_tensors(layer, swap), unload)
    return result
