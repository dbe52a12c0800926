"""Computes the non-persistent buffers of a model that was built on the meta device."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from tugline._base.torch_private import TorchDispatchMode, is_persistent, version_of
from tugline._storage.weights.construction import ConstructorCall, buffer_origin
from tugline._storage.weights.lazy_copy import LazyCopy, agreed
from tugline._storage.weights.module_copies import Swap

# The buffers that a call registered, in order, by their module's class and their name.
_Registered = dict[tuple[type, str], list[Tensor]]


def non_persistent_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Those on the meta device, each with its module and its name there."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta and not is_persistent(module, name):
                yield module, name, buffer


def changed_buffers(model: nn.Module) -> set[int]:
    """The ids of those that were replaced or written since their module registered them."""
    return {
        id(buffer)
        for module, name, buffer in non_persistent_buffers(model)
        if (origin := buffer_origin(module, name)) is not None
        and (not origin.is_from_own_constructor or version_of(buffer) > origin.version)
    }


def computed_buffers(model: nn.Module, wanted: set[int], value_of: Swap) -> dict[int, Tensor]:
    """By id, the values of those wanted buffers whose values can be known."""
    values = _from_timm(model, wanted - changed_buffers(model), value_of)
    buffers = [each for each in non_persistent_buffers(model) if id(each[2]) in wanted]
    largest = max((buffer.numel() for *_, buffer in buffers), default=0)
    # One call may register the buffers of every layer.
    rebuild = cache(partial(_registered_by, largest))
    for module, name, buffer in buffers:
        origin = buffer_origin(module, name)
        for call, index in origin.calls if origin else ():
            if id(buffer) not in values:
                place = type(module), name
                values |= _in_two_runs(partial(_rebuilt, buffer, rebuild, call, place, index))
    return values


def _from_timm(model: nn.Module, wanted: set[int], value_of: Swap) -> dict[int, Tensor]:
    values: dict[int, Tensor] = {}
    for module in reversed(list(model.modules())):
        if hasattr(type(module), "init_non_persistent_buffers"):
            own = {id(buffer) for *_, buffer in non_persistent_buffers(module)}
            if missing := (own & wanted) - values.keys():
                with suppress(Exception):  # The constructor may still tell.
                    values |= _in_two_runs(partial(_reinitialised, module, missing, value_of))
    return values


def _in_two_runs(compute: Callable[[int], dict[int, Tensor]]) -> dict[int, Tensor]:
    """The second run continues the first one's random numbers, so a random buffer is left out.
    The stored weights were trained with other ones.
    """
    with torch.random.fork_rng(devices=[]):
        return agreed(compute(0), compute(1))


def _reinitialised(
    module: nn.Module, wanted: set[int], value_of: Swap, run: int
) -> dict[int, Tensor]:
    def start_of(tensor: Tensor) -> Tensor:
        is_wanted = id(tensor) in wanted
        return torch.full_like(tensor, run, device="cpu") if is_wanted else value_of(tensor)

    lazy = LazyCopy(module, start_of)
    with lazy.running():
        lazy.model.init_non_persistent_buffers()
    named = module.named_buffers()
    return {id(each): lazy.model.get_buffer(key) for key, each in named if id(each) in wanted}


def _rebuilt(
    buffer: Tensor,
    rebuild: Callable[[ConstructorCall, int], _Registered],
    call: ConstructorCall,
    place: tuple[type, str],
    index: int,
    run: int,
) -> dict[int, Tensor]:
    found = rebuild(call, run).get(place, [])
    if len(found) != call.registered[place] or found[index].shape != buffer.shape:
        return {}
    is_written_since = version_of(buffer) > version_of(found[index])
    return {} if is_written_since else {id(buffer): found[index].detach()}


def _registered_by(largest: int, call: ConstructorCall, run: int) -> _Registered:
    """Calls the constructor again, with its buffers on the CPU and its parameters on meta."""
    registered: _Registered = {}

    def note(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if buffer is not None:
            registered.setdefault((type(module), name), []).append(buffer)

    def emptied(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    args, kwargs = copy.deepcopy((call.args, call.kwargs))
    with ExitStack() as stack:
        stack.enter_context(register_module_buffer_registration_hook(note))
        stack.enter_context(register_module_parameter_registration_hook(emptied))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(call.default_dtype)
        try:
            with torch.device("cpu"), _FilledEmpties(run, largest):
                call.kind(*map(_off_meta, args), **{k: _off_meta(v) for k, v in kwargs.items()})
        except Exception:  # It tells nothing, and the buffer is refused by its name.
            return {}
    # If it changes its arguments, the first call had changed them before they were noted.
    return registered if _contents((args, kwargs)) == _contents((call.args, call.kwargs)) else {}


def _off_meta(argument: Any) -> Any:
    is_meta = isinstance(argument, str | torch.device) and str(argument) == "meta"
    return type(argument)("cpu") if is_meta else argument


def _contents(value: Any, depth: int = 8) -> object:
    """Compares equal for a deep copy, even of an object that defines no equality."""
    if depth == 0 or isinstance(value, type) or callable(value):
        return None
    if isinstance(value, Mapping):
        return [(key, _contents(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_contents(item, depth - 1) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__dict__"):
        return _contents(vars(value), depth - 1)
    return value


class _FilledEmpties(TorchDispatchMode):
    """Gives uninitialised tensors a known value, but for those too large to become a buffer."""

    def __init__(self, value: int, most_elements: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._value, self._most_elements = value, most_elements

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.name().startswith(("aten::empty", "aten::new_empty")):
            return result
        is_small = result.numel() <= self._most_elements
        return result.fill_(self._value) if is_small else result.to("meta")
