"""What an operator's schema says about a call, and what it fails to say."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tugline._base.torch_private import OpOverload, schema_of

# Batch norm updates these in training, and its schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


def bind(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by name, in the schema's order."""
    return {
        parameter.name: args[i]
        if i < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for i, parameter in enumerate(schema_of(op).arguments)
    }


def written_by(op: OpOverload, arguments: dict[str, Any]) -> list[Tensor]:
    names = [p.name for p in schema_of(op).arguments if p.alias_info and p.alias_info.is_write]
    if op.namespace == "aten" and arguments.get("training", "update_stats" in op.name()):
        names += [name for name in _RUNNING_STATISTICS if name in arguments and name not in names]
    return tensors_among([arguments[name] for name in names])


def is_random(op: OpOverload, arguments: dict[str, Any]) -> bool:
    # The backward ops of attention have the tag, but take the seed of their forward op.
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags
    if not is_seeded or schema_of(op).name.endswith("_backward"):
        return False
    return bool(arguments.get("dropout_p", arguments.get("dropout")) != 0)


def without_unused(op: OpOverload, arguments: dict[str, Any]) -> dict[str, Any]:
    # cuDNN's has no such argument, since it is only for training.
    is_training = arguments.get("train", "cudnn" in op.name())
    if schema_of(op).name.endswith("batch_norm_backward") and is_training:
        # Naming them would make the next forward pass wait for this op.
        return arguments | dict.fromkeys(_RUNNING_STATISTICS)
    return arguments


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in nested for item in items if isinstance(item, Tensor)]
