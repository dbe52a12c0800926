"""Notes what the meta device would forget while a model is built.

A buffer there has lost its values, so this notes the constructor calls that computed it. A new
adapter has lost its random numbers, so this notes the generator's state. Importing the module
adds torch's global registration hooks, which change nothing in any model.
"""

import copy
import dis
import functools
import inspect
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from tugline._base.torch_private import tree_leaves, version_of


@dataclass(frozen=True, eq=False)
class ConstructorCall:
    kind: type[nn.Module]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    default_dtype: torch.dtype
    # How many buffers it registered, by their module's class and their name.
    registered: Counter[tuple[type, str]] = field(default_factory=Counter)


@dataclass
class BufferOrigin:
    # The repeatable calls that were running, innermost first, and the buffer's index in each.
    calls: list[tuple[ConstructorCall, int]]
    is_from_own_constructor: bool
    # Its count of writes when its module was complete, as near as hooks can tell.
    version: int
    is_complete: bool = False


@dataclass(frozen=True)
class AdapterOrigin:
    generator_state: Tensor
    # Whether peft went on to load trained values, which the meta device dropped.
    is_loaded: bool


def _by_module() -> Any:
    """By identity, because a module that is half built may not have its hash yet."""
    return WeakIdKeyDictionary()


_calls: dict[nn.Module, ConstructorCall | None] = _by_module()
_buffers: dict[nn.Module, dict[str, BufferOrigin]] = _by_module()
_adapters: dict[nn.Module, AdapterOrigin] = _by_module()
_escaped: dict[nn.Module, set[str]] = _by_module()


def buffer_origin(module: nn.Module, name: str) -> BufferOrigin | None:
    """None if the module is a copy, or was built before tugline was imported."""
    return _buffers.get(module, {}).get(name)


def adapter_origin(base: nn.Module) -> AdapterOrigin | None:
    """How peft first adapted that model."""
    return _adapters.get(base)


def escaped_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Those that were built under the meta device, but are real: `torch.Tensor(n)` ignores it."""
    for module in model.modules():
        names = _escaped.get(module, ())
        yield from (each for name, each in module.named_parameters(recurse=False) if name in names)


def _note_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
    if parameter.is_meta or torch.get_default_device().type != "meta":
        if module in _escaped:
            _escaped[module].discard(name)
    # One of torch's own layers is real only if the user asked for that.
    elif not type(module).__module__.startswith("torch.") and id(module) in _constructors():
        _escaped.setdefault(module, set()).add(name)


def _note_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if buffer is None or not buffer.is_meta or nn.parameter.is_lazy(buffer):
        return
    running = _constructors()
    calls = []
    for each, frame in running.values():
        if each not in _calls:
            _calls[each] = _call_in(frame, type(each))
        if (call := _calls[each]) is not None:
            calls.append((call, call.registered[type(module), name]))
            call.registered[type(module), name] += 1
    origin = BufferOrigin(calls, id(module) in running, version_of(buffer))
    _buffers.setdefault(module, {})[name] = origin


def _note_completion(_parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """A constructor may fill a buffer after it registers it, and is over when a parent has it."""
    if child is not None and child in _buffers:
        for name, buffer in child.named_buffers(recurse=False):
            if (origin := buffer_origin(child, name)) and not origin.is_complete:
                origin.version, origin.is_complete = version_of(buffer), True


def _note_adapter(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if child is None or not type(parent).__module__.startswith("peft."):
        return
    if any(parameter.is_meta for parameter in child.parameters()):
        callers = {frame.f_code.co_name for frame in _frames() if _is_of_a_library(frame)}
        is_loaded = not callers.isdisjoint({"from_pretrained", "load_adapter"})
        first = _adapters.get(child) or AdapterOrigin(torch.get_rng_state(), is_loaded)
        _adapters[child] = AdapterOrigin(first.generator_state, first.is_loaded or is_loaded)


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _is_of_a_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("peft.", "transformers."))


def _constructors() -> dict[int, tuple[nn.Module, FrameType]]:
    """By id, the modules that are being built, innermost first, each with its outermost frame."""
    running = {}
    for frame in _frames():
        if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
            built = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(built, nn.Module):
                running[id(built)] = built, frame
    return running


def _call_in(frame: FrameType, kind: type[nn.Module]) -> ConstructorCall | None:
    """None unless the frame is sure to hold the arguments that the class was called with."""
    code = frame.f_code
    if code is not getattr(kind.__init__, "__code__", None) or _may_lose_arguments(code):
        return None
    names, more_args, more_kwargs, values = inspect.getargvalues(frame)
    args = [values[name] for name in names[1 : code.co_argcount]]
    kwargs = {name: values[name] for name in names[code.co_argcount :]}
    args += values[more_args] if more_args else ()
    kwargs |= values[more_kwargs] if more_kwargs else {}
    if any(map(_holds_tensors, tree_leaves((args, kwargs)))):
        return None
    try:
        # The caller may go on to change a config, and to build the next layer from it.
        args, kwargs = copy.deepcopy((args, kwargs))
    except Exception:
        return None
    return ConstructorCall(kind, tuple(args), kwargs, torch.get_default_dtype())


@functools.cache
def _may_lose_arguments(code: CodeType) -> bool:
    """Whether the function assigns to an argument, or may take an item out of one."""
    names, more_args, more_kwargs = inspect.getargs(code)
    for instruction in dis.get_instructions(code):
        if any(word in instruction.opname for word in ("STORE_FAST", "STORE_DEREF", "DELETE_")):
            # Some instructions do the work of two, and name two variables.
            targets = set(tree_leaves(instruction.argval))
            if targets & {*names, more_args, more_kwargs}:
                return True
    return not {"pop", "popitem", "popleft", "next"}.isdisjoint(code.co_names)


def _holds_tensors(argument: object) -> bool:
    if isinstance(argument, nn.Module):
        return any(True for _ in (*argument.parameters(), *argument.buffers()))
    return isinstance(argument, Tensor) and (argument.is_meta or argument.requires_grad)


register_module_buffer_registration_hook(_note_buffer)
register_module_module_registration_hook(_note_completion)
register_module_module_registration_hook(_note_adapter)
register_module_parameter_registration_hook(_note_parameter)
