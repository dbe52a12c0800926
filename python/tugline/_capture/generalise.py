"""Says whether a capture with free sizes computes the same as one with fixed sizes."""

from typing import Any

import torch
from torch import Tensor

from tugline._base.torch_private import OpOverload, storage_id, tree_map_only
from tugline._capture import blocks
from tugline._capture.blocks import Message
from tugline._capture.pytrees import tensors_in
from tugline._capture.step import Capture

aten = torch.ops.aten

_SIZE_OPS = ("tugline::size", "tugline::guard")


def may_generalise(fixed: Capture) -> bool:
    """What it does to Python objects may follow the sizes too."""
    ops = fixed.program.get("ops", [])
    return _has_only_torch_ops(ops) and not fixed.lookups and not fixed.changes


def generalises(general: Capture, fixed: Capture) -> bool:
    return (
        not (general.program and _writes_across_modules(general.program))
        and general.program.get("fetch_names") == fixed.program.get("fetch_names")
        and _kernels(general) == _kernels(fixed)
    )


def _has_only_torch_ops(ops: list[Message]) -> bool:
    """Callbacks, branches and custom operators are recorded with their results' sizes."""
    return all(op["type"].startswith("aten::") or op["type"] in _SIZE_OPS for op in ops)


def _writes_across_modules(program: Message) -> bool:
    """Whether a write must show in a view that a cut may have parted from it. The runtime joins
    such views by their captured strides, which those of free size lack.
    """
    variables, ops = program["variables"], program["ops"]
    last_read = {read: index for index, op in enumerate(ops) for read in blocks.read_by([op])}
    last_read |= dict.fromkeys(program["fetches"], len(ops))
    views: dict[int, list[int]] = {variables[feed]["storage"]: [feed] for feed in program["feeds"]}
    born: dict[int, int] = {}
    for index, op in enumerate(ops):
        for written in op["writes"]:
            storage = variables[written]["storage"]
            live = [v for v in views.get(storage, ()) if last_read.get(v, 0) > index]
            is_free = any(variables[v]["sizes"] and not variables[v]["strides"] for v in live)
            if is_free and set(live) != {written}:
                first, last = sorted((born.get(storage, 0), op["position"]))
                if any(first < call["position"] <= last for call in program["calls"]):
                    return True
        for made in blocks.defined_by([op]):
            views.setdefault(variables[made]["storage"], []).append(made)
            born.setdefault(variables[made]["storage"], op["position"])
    return False


def _kernels(captured: Capture) -> list[Any]:
    """The calls that compute, with their numbers, and their tensors' origins and layouts.

    torch and the model may both take another path when a size is a symbol.
    """
    kernels: list[Any] = []
    # By storage, the kernel that made it.
    origins: dict[int, int | None] = {}

    def describe(tensor: Tensor) -> str:
        sizes, strides = captured.on_example([list(tensor.shape), list(tensor.stride())])
        steps = [stride for size, stride in zip(sizes, strides, strict=True) if size > 1]
        return f"{origins.get(storage_id(tensor))} {tensor.dtype} {sizes} {steps}"

    for op, args, kwargs, results in captured.calls:
        if not isinstance(op, OpOverload) or op.is_view or op is aten._unsafe_view.default:
            continue
        if op is aten.slice_backward.default and captured.on_example([*args[0].shape]) == args[1]:
            # A mere copy. torch leaves `x[:]` out only where the size is fixed.
            origins[storage_id(results)] = origins.get(storage_id(args[0]))
            continue
        kernels.append((op, tree_map_only(Tensor, describe, (args, kwargs))))
        origins |= dict.fromkeys(map(storage_id, tensors_in(results)), len(kernels))
    return kernels
