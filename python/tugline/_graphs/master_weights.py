"""The float32 copies of 16-bit parameters, which are entries of their optimiser's state."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from tugline._base.torch_private import tree_map_only
from tugline._capture.blocks import Message

# The entry's name, as in exec/optimizer_ops.cpp. An optimiser may have a "master" of its own.
MASTER = "tugline_master"
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

# Each optimiser that has our hooks, with the float32 state that it is loading.
_loading: WeakKeyDictionary[Optimizer, dict[Tensor, dict[str, Any]]] = WeakKeyDictionary()


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in _HALVES.values()


def mark_parameters(variables: list[Message], is_fast: bool, has_masters: bool) -> None:
    """Tells the compiler what it must keep in float32 for a program's 16-bit parameters."""
    for parameter in (variables[each["parameter"]] for each in variables if "parameter" in each):
        if parameter["dtype"] in _HALVES:
            parameter["has_float32_gradient"] = is_fast or has_masters
            parameter["has_master_weight"] = has_masters


def take_master(parameter: Tensor, state: dict[str, Any]) -> Tensor:
    """Removes the master weight from the state, or makes one. The rest becomes float32 too."""
    master: Tensor | None = state.pop(MASTER, None)
    if master is None or master.dtype != torch.float32:
        _cast(state, parameter.dtype, torch.float32)
        return parameter.float()
    # The user has written the elements that are no longer the master's, rounded.
    return torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)


def drop_master(parameter: Tensor, state: dict[str, Any]) -> None:
    """Gives the state the form that the optimiser's own `step` expects for the parameter."""
    if is_half(parameter) and state.pop(MASTER, None) is not None:
        _cast(state, torch.float32, parameter.dtype)


def _cast(state: dict[str, Any], source: torch.dtype, target: torch.dtype) -> None:
    for name in state.keys() - {"step"}:
        state[name] = tree_map_only(
            Tensor, lambda each: each.to(target) if each.dtype == source else each, state[name]
        )


def allow_masters_in(optimizer: Optimizer) -> None:
    """Has `load_state_dict` keep float32 state, which torch would round to the parameter's dtype.

    The optimiser's own `step` cannot use such state, and so rounds it first.
    """
    if optimizer in _loading:
        return
    _loading[optimizer] = {}
    optimizer.register_load_state_dict_pre_hook(_before_loading)
    optimizer.register_load_state_dict_post_hook(_after_loading)
    optimizer.register_step_pre_hook(drop_masters)


def drop_masters(optimizer: Optimizer, *_: object) -> None:
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor):
            drop_master(parameter, state)


def _before_loading(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """torch is given rounded state, because it warns if it has to round any."""
    _loading[optimizer], rounded = {}, dict(state_dict["state"])
    # torch reports groups that do not match.
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved["params"], strict=False):
            if MASTER in (state := rounded.get(key, {})) and is_half(parameter):
                _loading[optimizer][parameter], rounded[key] = state, dict(state)
                drop_master(parameter, rounded[key])
    return state_dict | {"state": rounded}


def _after_loading(optimizer: Optimizer) -> None:
    saved, _loading[optimizer] = _loading[optimizer], {}
    for parameter, state in saved.items():
        entries = {name: value for name, value in state.items() if name != "step"}
        copy = partial(Tensor.to, device=parameter.device, copy=True)
        optimizer.state[parameter] |= tree_map_only(Tensor, copy, entries)
