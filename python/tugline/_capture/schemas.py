"""What an operator's schema says about a call, and what it fails to say."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tugline._base.torch_private import OpOverload, schema_of

# Batch norm updates these in training, and its schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


class _Signature(NamedTuple):
    # This has every argument, in the schema's order.
    defaults: dict[str, Any]
    written: list[str]
    has_results: bool
    reads_values: bool
    has_statistics: bool
    is_seeded: bool
    is_batch_norm_backward: bool


@functools.lru_cache(maxsize=4096)
def _signature(op: OpOverload) -> _Signature:
    """Each look at a schema copies its parts from C++, which is too slow to do for each call."""
    schema = schema_of(op)
    defaults = {parameter.name: parameter.default_value for parameter in schema.arguments}
    return _Signature(
        defaults,
        [p.name for p in schema.arguments if p.alias_info and p.alias_info.is_write],
        bool(schema.returns),
        torch.Tag.data_dependent_output in op.tags,
        op.namespace == "aten" and not defaults.keys().isdisjoint(_RUNNING_STATISTICS),
        # The backward ops of attention have the tag, but take the seed of their forward op.
        torch.Tag.nondeterministic_seeded in op.tags and not schema.name.endswith("_backward"),
        schema.name.endswith("batch_norm_backward"),
    )


def bind(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by name, in the schema's order."""
    defaults = _signature(op).defaults
    return defaults | kwargs | dict(zip(defaults, args, strict=False))


def has_results(op: OpOverload) -> bool:
    return _signature(op).has_results


def reads_values(op: OpOverload) -> bool:
    """Whether it returns a Python value that depends on a tensor's values."""
    return _signature(op).reads_values


def written_by(op: OpOverload, arguments: dict[str, Any]) -> list[Tensor]:
    signature = _signature(op)
    names = signature.written
    if signature.has_statistics and arguments.get("training", "update_stats" in op.name()):
        names = names + [n for n in _RUNNING_STATISTICS if n in arguments and n not in names]
    return tensors_among([arguments[name] for name in names]) if names else []


def is_random(op: OpOverload, arguments: dict[str, Any]) -> bool:
    if not _signature(op).is_seeded:
        return False
    return bool(arguments.get("dropout_p", arguments.get("dropout")) != 0)


def without_unused(op: OpOverload, arguments: dict[str, Any]) -> dict[str, Any]:
    # cuDNN's op has no `train` argument, since it is only for training.
    if _signature(op).is_batch_norm_backward and arguments.get("train", "cudnn" in op.name()):
        # Reading the running statistics would make the next forward pass wait for this op.
        return arguments | dict.fromkeys(_RUNNING_STATISTICS)
    return arguments


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def map_only(kinds: type | tuple[type, ...], function: Callable[[Any], Any], value: Any) -> Any:
    """A quick `tree_map_only` for an op's arguments, whose only containers are the plain ones."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([x if type(x) is int else map_only(kinds, function, x) for x in value])
    if kind is dict:
        return {key: map_only(kinds, function, item) for key, item in value.items()}
    return function(value) if isinstance(value, kinds) else value
