"""Checks that a training capture with dynamic dimensions computes what a static one does."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from tugline._base.torch_private import OpOverload, storage_id, tree_map_only
from tugline._capture import blocks
from tugline._capture.batch import Axis
from tugline._capture.blocks import Message
from tugline._capture.pytrees import tensors_in
from tugline._capture.step import Capture, Subject

aten = torch.ops.aten

_SIZE_OPS = ("tugline::size", "tugline::guard")
_ROWS = "rows"


def with_dynamic_dims(subject: Subject, axes: Collection[Axis], rows: Collection[Axis]) -> Subject:
    """Makes `axes` dynamic. Those that are in `rows` share one symbol."""
    dynamic = [axis for axis, _ in subject.batch.shape if axis in axes]
    return dataclasses.replace(
        subject, dynamic={x: _ROWS if x in rows else str(x) for x in dynamic}
    )


def may_generalise(static: Capture) -> bool:
    """A capture that changes Python objects stays static, since those changes may follow a size."""
    ops = static.program.get("ops", [])
    return _has_only_torch_ops(ops) and not static.lookups and not static.changes


def generalises(general: Capture, static: Capture) -> bool:
    return (
        not _specialises_a_length(general)
        and not (general.program and _writes_across_modules(general.program))
        and general.program.get("fetch_names") == static.program.get("fetch_names")
        and _kernels(general) == _kernels(static)
    )


def _specialises_a_length(captured: Capture) -> bool:
    """Such a program would serve a single length. The rows and the strides may be specialised."""
    domain = captured.domain
    return domain is not None and any(
        name in domain.specialised and name != _ROWS and not axis.is_stride
        for axis, name in domain.names.items()
    )


def _has_only_torch_ops(ops: list[Message]) -> bool:
    """Callbacks, branches and custom operators are recorded with their results' sizes."""
    return all(op["type"].startswith("aten::") or op["type"] in _SIZE_OPS for op in ops)


def _writes_across_modules(program: Message) -> bool:
    """Whether a write must be visible in a view that may be on another stage. The runtime rebuilds
    such views from their captured strides, which a variable with a dynamic dimension lacks.
    """
    variables, ops = program["variables"], program["ops"]
    last_read = {read: index for index, op in enumerate(ops) for read in blocks.read_by([op])}
    last_read |= dict.fromkeys(program["fetches"], len(ops))
    views: dict[int, list[int]] = {variables[feed]["storage"]: [feed] for feed in program["feeds"]}
    first_positions: dict[int, int] = {}
    for index, op in enumerate(ops):
        for written in op["writes"]:
            storage = variables[written]["storage"]
            live = [v for v in views.get(storage, ()) if last_read.get(v, 0) > index]
            is_dynamic = any(variables[v]["sizes"] and not variables[v]["strides"] for v in live)
            if is_dynamic and set(live) != {written}:
                first, last = sorted((first_positions.get(storage, 0), op["position"]))
                if any(first < call["position"] <= last for call in program["calls"]):
                    return True
        for made in blocks.defined_by([op]):
            views.setdefault(variables[made]["storage"], []).append(made)
            first_positions.setdefault(variables[made]["storage"], op["position"])
    return False


def _kernels(captured: Capture) -> list[Any]:
    """Lists the calls that compute, with their scalars and their tensors' producers and layouts.

    torch and the model may both take another path when a size is a symbol.
    """
    kernels: list[Any] = []
    # For each storage, the number of the kernel that produced it.
    origins: dict[int, int | None] = {}

    def describe(tensor: Tensor) -> str:
        sizes, strides = captured.on_example([list(tensor.shape), list(tensor.stride())])
        steps = [stride for size, stride in zip(sizes, strides, strict=True) if size > 1]
        return f"{origins.get(storage_id(tensor))} {tensor.dtype} {sizes} {steps}"

    for op, args, kwargs, results in captured.calls:
        if not isinstance(op, OpOverload) or op.is_view or op is aten._unsafe_view.default:
            continue
        if op is aten.slice_backward.default and captured.on_example([*args[0].shape]) == args[1]:
            # This is a plain copy. torch elides `x[:]` only for a static size.
            origins[storage_id(results)] = origins.get(storage_id(args[0]))
            continue
        kernels.append((op, tree_map_only(Tensor, describe, (args, kwargs))))
        origins |= dict.fromkeys(map(storage_id, tensors_in(results)), len(kernels))
    return kernels
