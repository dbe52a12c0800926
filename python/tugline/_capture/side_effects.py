"""Deals with what a forward pass does to Python objects while it is captured."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor, nn

from tugline._base.errors import NeedsPythonError
from tugline._base.torch_private import (
    FakeTensor,
    disable_dispatch_modes,
    tree_leaves,
    tree_map_only,
)
from tugline._capture.blocks import variables_in
from tugline._capture.dependencies import KEPT_BY_FORWARD
from tugline._capture.python_state import Change
from tugline._capture.recorder import Recorder
from tugline._capture.stacks import Stack

# Every step would have to transfer a larger side output, whether or not anyone reads it.
_MAX_OUTPUT_ELEMENTS = 1 << 16


class CarriedTensorError(NeedsPythonError):
    def __init__(self, where: str, place: str, stack: Stack) -> None:
        super().__init__(f"it carries a tensor from one call to the next in {where}", place)
        self.stack = stack


@dataclass
class Effects:
    """What a forward pass has done beside returning its result."""

    # Each `self.state = new` gives a pair of the old and the new tensor.
    rebound: list[tuple[Tensor, Tensor]]
    # Every step replays these, with real tensors in place of fake ones.
    changes: list[Change]
    # These store a tensor for the user to read, so every step must fetch it.
    side_outputs: list[Change] = field(default_factory=list)
    # No change was left out for holding a symbol or a fake tensor.
    is_complete: bool = True


def effects_of(recorder: Recorder, changes: list[Change], read_names: Collection[str]) -> Effects:
    """Sorts the changes. It also undoes each rebinding of state, which becomes a copy op."""
    table, effects = recorder.table, Effects([], [])
    if not changes:
        return effects
    varying, reading_inputs = recorder.varying(), recorder.reading_inputs()
    read = {id(tensor) for tensor in recorder.state.values()}

    def real(fake: Tensor) -> Tensor:
        value = recorder.examples.run(lambda values: values[0].clone(), [fake])
        with disable_dispatch_modes():
            value = value if recorder.target.is_cuda_script else value.cpu()
        if value.dim() == 0:
            setattr(value, KEPT_BY_FORWARD, True)
        return value

    for change in changes:
        old, new, owner = change.old, change.new, change.owner
        if isinstance(old, Tensor) and isinstance(new, FakeTensor):
            is_member = isinstance(owner, nn.Module) and change.container is not vars(owner)
            is_state = (old.shape, old.dtype) == (new.shape, new.dtype) and (
                is_member or id(old) in read
            )
            if is_state and table.variable(new) in reading_inputs:
                effects.rebound.append((old, new))
                change.put(old)
                continue
        if table.sizes and change.accumulates and not isinstance(owner, nn.Module):
            # A log outside the model is written once, so it gets the sizes of this batch.
            change.new = new = table.on_example(new)
        symbolic = _symbolic_in(new)
        leaves = {id(leaf) for leaf in tree_leaves(new) if isinstance(leaf, FakeTensor)}
        if not symbolic:
            effects.changes.append(change)
        elif any(table.known_variable(each) in varying for each in symbolic):
            # If a later pass reads the tensor, `refuse_carried_tensors` raises.
            if isinstance(new, FakeTensor) and (new.dim() == 0 or change.key not in read_names):
                effects.side_outputs.append(change)
        elif not table.sizes and all(id(each) in leaves for each in symbolic):
            effects.changes.append(replace(change, new=tree_map_only(FakeTensor, real, new)))
        else:
            effects.is_complete = False
    # A cache that loses its tensor must also lose the flag that says it is filled.
    effects.changes = [x for x in effects.changes if effects.is_complete or x.accumulates]
    effects.side_outputs = [
        x for x in effects.side_outputs if table.on_example(x.new.numel()) <= _MAX_OUTPUT_ELEMENTS
    ]
    return effects


def _symbolic_in(value: Any, levels: int = 4) -> list[Any]:
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, FakeTensor | SymInt | SymFloat):
            found.append(leaf)
        elif levels and not isinstance(leaf, type | ModuleType) and hasattr(leaf, "__dict__"):
            found += _symbolic_in(list(vars(leaf).values()), levels - 1)
    return found


def record_rebinding(recorder: Recorder, state: Tensor, new: Tensor) -> None:
    """Makes `self.state = new` a copy, after the last op that reads the old value."""
    target, source = recorder.table.variable(state), recorder.table.variable(new)
    readers = [
        op
        for op in recorder.ops
        if target in map(recorder.table.storage, variables_in(op["arguments"]))
        or recorder.table.storage(source)
        in map(recorder.table.storage, variables_in(op["results"]))
        or recorder.table.storage(source) in map(recorder.table.storage, op["writes"])
    ]
    last = readers[-1] if readers else recorder.ops[0]
    recorder.ops.append(
        {
            **{key: last[key] for key in ("role", "position", "module", "source")},
            "type": "aten::copy_",
            "arguments": [{"variable": target}, {"variable": source}, {"boolean": False}],
            "writes": [target],
            "results": [],
        }
    )


def refuse_carried_tensors(
    recorder: Recorder, forward: Callable[[], object], where: str, shares_sizes: bool
) -> None:
    """Reruns a forward pass that stored tensors, and raises if it reads one that came from the
    batch or the weights. A cache of constants or a side output is harmless.

    With `shares_sizes`, the second pass may read the dynamic dimensions that the first measured.
    """
    carried = {i for i in recorder.varying() if "kind" not in recorder.variables[i]}
    if shares_sizes and recorder.table.sizes:
        carried -= recorder.table.sizes.of_dynamic_dims.keys()

    first_pass = len(recorder.ops)
    logged, calls = len(recorder.forward_ops), len(recorder.calls)
    recorder.in_backward = False
    forward()
    second_pass, recorder.ops = recorder.ops[first_pass:], recorder.ops[:first_pass]
    del recorder.forward_ops[logged:], recorder.calls[calls:]
    for op in second_pass:
        if carried.intersection(variables_in(op["arguments"])):
            raise CarriedTensorError(where, op["source"], recorder.stacks[op["source"]])


def seed_from_torch() -> int:
    """Derives a seed that follows `torch.manual_seed`, without advancing the user's generator."""
    digest = hashlib.blake2b(torch.get_rng_state().numpy().tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
