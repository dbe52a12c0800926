"""Finds the Python functions behind the operators of torch.library."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import _compile
from torch._library import autograd as _autograd
from torch._library import custom_ops as _custom_ops
from torch._library.custom_ops import CustomOpDef

from tugline._base.native import core
from tugline._base.torch_private import OpOverload

_Kernel = Callable[..., Any]

# The attributes in which a `register_autograd` formula holds the user's functions.
FORMULA_METHODS = {"setup_context": "_setup_context_fn", "backward": "_backward_fn"}
# The prefix of the attributes that torch.library sets on a formula's `ctx`.
CTX_PREFIX = "_pt_"

_DEVICES = ("cpu", "cuda")
# The dispatch keys of kernels that can serve those devices.
_KEYS = re.compile("CPU|CUDA|Composite(Ex|Im)plicitAutograd(NonFunctional)?|")
_WRAPPERS = (_compile.__file__, torch.library.__file__, _custom_ops.__file__)


def loaded_op_libraries() -> list[bytes]:
    """The files of this process's C++ operators, which a node may have to load too."""
    return [os.fsencode(path) for path in sorted(torch.ops.loaded_libraries)]


def is_implemented(name: str) -> bool:
    return torch._C._dispatch_has_kernel(name)


def has_cuda_kernel(op: OpOverload) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA")


def has_python_kernel(op: OpOverload, devices: Sequence[str] = _DEVICES) -> bool:
    return any(_registration(op, device) for device in devices)


def operators_named_by(attributes: set[str]) -> list[OpOverload]:
    """The Python operators that code can reach from `torch.ops` by reading those attributes."""
    if "ops" not in attributes:
        return []
    return [
        getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        for namespace, name, overload in _registered_names(len(torch.library._impls))
        if namespace in attributes and name in attributes
    ]


@functools.lru_cache(maxsize=1)
def _registered_names(_registrations: int) -> list[tuple[str, str, str]]:
    entries = (entry.split("/") for entry in list(torch.library._impls))
    names = {(ns, name) for ns, name, key in entries if _KEYS.fullmatch(key) and ns != "aten"}
    # `_impls` loses a redefined custom_op when its earlier definition is collected.
    names |= {name.partition("::")[::2] for name in list(_custom_ops.OPDEFS)}
    return sorted((space, *name.partition(".")[::2]) for space, name in names)


def kernel_of(op: OpOverload, device: str) -> _Kernel | None:
    """The callable that the user registered for that type of device, or None for a C++ kernel."""
    if (definition := _custom_ops.OPDEFS.get(op.name())) is not None:
        return kernel_of_definition(definition, device)
    if (found := _registration(op, device)) is None:
        return None
    kernel, takes_keyset = found
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.upper()))
    return functools.partial(kernel, keys) if takes_keyset else _unwrapped(kernel)


def _registration(op: OpOverload, device: str) -> tuple[_Kernel, bool] | None:
    return core.python_kernel(op._schema.name, op._schema.overload_name, device.upper())


def kernel_of_definition(definition: CustomOpDef, device: str) -> _Kernel:
    kernels = definition._backend_fns
    if device in definition._disabled_kernel or not {device, None} & kernels.keys():
        return definition._init_fn
    return _unwrapped(kernels[device if device in kernels else None])


def code_behind(name: str) -> object:
    """The functions that the operator runs now. This is fast enough to call before each step."""
    if (definition := _custom_ops.OPDEFS.get(name)) is not None:
        formula = definition._setup_context_fn, definition._backward_fn
        return *(kernel_of_definition(definition, device) for device in _DEVICES), *formula
    if not (registrations := torch._C._dispatch_dump(name)):
        return None
    return _cached_kernels(torch._library.utils.lookup_op(name), registrations)


@functools.lru_cache(maxsize=256)
def _cached_kernels(op: OpOverload, _registrations: str) -> tuple[_Kernel | None, ...]:
    return tuple(kernel_of(op, device) for device in _DEVICES)


def formula_behind(function: Any) -> tuple[str, object] | None:
    """The operator's name and formula, if torch.library generated this autograd.Function."""
    if function.__module__ != _autograd.__name__:
        return None
    closure = _closure_of(function.backward)
    if "info" not in closure:  # An operator that takes or returns lists has one more wrapper.
        closure = _closure_of(closure["orig_backward"])
    return function.__name__.removeprefix("GeneratedBackwardFor_"), closure["info"]


def _closure_of(function: _Kernel) -> dict[str, Any]:
    cells = function.__closure__ or ()
    return dict(zip(function.__code__.co_freevars, (c.cell_contents for c in cells), strict=True))


def _unwrapped(kernel: _Kernel) -> _Kernel:
    """Strips the wrappers by which torch.library keeps the compiler out of a kernel."""
    while isinstance(kernel, FunctionType) and kernel.__code__.co_filename in _WRAPPERS:
        closure = _closure_of(kernel)
        kernel = closure["fn" if "fn" in closure else "func"]
    return kernel
