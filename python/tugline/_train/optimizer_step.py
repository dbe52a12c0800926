"""The operator by which a stage runs an optimiser's own `step`, on the parameters that it owns."""

import functools
import pickle
from collections import defaultdict
from dataclasses import dataclass

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from tugline._base.torch_private import optimizer_attributes
from tugline._capture.callback import as_kernel
from tugline._capture.pickling import LoadedFunction
from tugline._graphs.master_weights import MASTER, drop_master, is_half, take_master
from tugline._graphs.optimizer import Entries, ParameterState, entries_of
from tugline._train.packed import pack, unpack


@dataclass
class OptimizerSpec:
    """The caller's optimiser at this step, without its parameters and their state."""

    # The pickle of a function that returns its class.
    kind: bytes
    attributes: Entries
    groups: list[Entries]
    # It steps a float32 copy of each 16-bit parameter.
    has_masters: bool


def step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    presences: list[Tensor | None],
    states: list[Tensor],
    groups: list[int],
    spec: Tensor,
) -> None:
    """A gradient whose presence is 0 stands for None."""
    given: OptimizerSpec = unpack(spec.clone())
    held_states: list[ParameterState] = [unpack(state) or ParameterState() for state in states]
    handles = [
        torch.nn.Parameter(_weights_to_step(parameter.data, held.state, given.has_masters))
        for parameter, held in zip(parameters, held_states, strict=True)
    ]
    members: dict[int, list[Tensor]] = defaultdict(list)
    own_entries: dict[int, Entries] = defaultdict(dict)
    own_attributes: Entries = {}
    for handle, gradient, presence in zip(handles, gradients, presences, strict=True):
        handle.grad = gradient.data.to(handle.dtype) if presence is None or presence else None
    for handle, held, group in zip(handles, held_states, groups, strict=True):
        members[group].append(handle)
        own_entries[group] |= held.group
        own_attributes |= held.attributes

    optimizer = object.__new__(_class_of(given.kind))
    entries = [each | own_entries[i] for i, each in enumerate(given.groups)]
    attributes = given.attributes | own_attributes
    before = [_pickles(each) for each in (attributes, *entries)]
    state = {
        handle: held.state for handle, held in zip(handles, held_states, strict=True) if held.state
    }
    if isinstance(optimizer, Adagrad):
        # Before torch 2.12, only Adagrad's constructor creates the state.
        start = attributes["defaults"]["initial_accumulator_value"]
        for handle in (handle for handle in handles if handle not in state):
            state[handle] = Adagrad([handle], initial_accumulator_value=start).state[handle]
    built = {"param_groups": [each | {"params": members[i]} for i, each in enumerate(entries)]}
    Optimizer.__setstate__(optimizer, attributes | built | {"state": defaultdict(dict, state)})
    optimizer.step()

    own_attributes = _changes(optimizer_attributes(optimizer), before[0], own_attributes)
    for i, each in enumerate(optimizer.param_groups):
        own_entries[i] = _changes(entries_of(each), before[i + 1], own_entries[i])
    for parameter, handle, packed, group in zip(parameters, handles, states, groups, strict=True):
        # It is a master weight, or `step` did `p.data = p.data - update`.
        if not handle.is_set_to(parameter):
            parameter.data.copy_(handle.data)
        # State that has been copied into its packed form is freed before the next is.
        held = ParameterState(optimizer.state.pop(handle, {}), own_entries[group], own_attributes)
        if given.has_masters and is_half(parameter):
            held.state[MASTER] = handle.data
        if (repacked := pack(held, packed)) is not packed:
            packed.set_(repacked)  # type: ignore[call-overload]


def _weights_to_step(parameter: Tensor, state: Entries, has_masters: bool) -> Tensor:
    if has_masters and is_half(parameter):
        return take_master(parameter, state)
    drop_master(parameter, state)
    return parameter


def _pickles(entries: Entries) -> dict[str, bytes]:
    return {name: cloudpickle.dumps(value) for name, value in entries.items()}


def _changes(entries: Entries, before: dict[str, bytes], known: Entries) -> Entries:
    after = _pickles(entries)
    return {k: v for k, v in entries.items() if k in known or after[k] != before.get(k)}


@functools.lru_cache(maxsize=8)
def _class_of(kind: bytes) -> type[Optimizer]:
    found: type[Optimizer] = LoadedFunction(kind, []).call(pickle.dumps((((), {}), [])), [])
    return found


_library = torch.library.Library("tugline_python", "FRAGMENT")
_library.define(
    "step(Tensor(a!)[] parameters, Tensor(b!)[] gradients, Tensor?[] presences, "
    "Tensor(c!)[] states, int[] groups, Tensor recipe) -> ()"
)
_library.impl("step", as_kernel(step), "CompositeExplicitAutograd")
