"""Finds the Python function behind an operator of torch.library."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload

Kernel = Callable[..., Any]

_DEVICES = ("cpu", "cuda")
# Those that serve tensors on any device.
_COMPOSITE_KEYS = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
    "",
)
_KEYS = ("CPU", "CUDA", *_COMPOSITE_KEYS)
_WRAPPERS = ("torch/_compile.py", "torch/library.py", "torch/_library/custom_ops.py")
_ANY_VALUE: dict[str, object] = {
    "BoolType": False,
    "DeviceObjType": "cpu",
    "FloatType": 0.0,
    "ListType": [],
    "OptionalType": None,
    "StringType": "",
    "ScalarTypeType": torch.float32,
    "LayoutType": torch.strided,
    "MemoryFormatType": torch.contiguous_format,
}


def is_written_in_python(op: OpOverload) -> bool:
    return any(serves(op, device) for device in _DEVICES)


def serves(op: OpOverload, device: str) -> bool:
    """Whether it has a kernel in Python for that type of device."""
    name = op.name().replace("::", "/")
    keys = device.upper(), *_COMPOSITE_KEYS
    return any(f"{name}/{key}" in torch.library._impls for key in keys)


def operators_named_by(attributes: set[str]) -> list[OpOverload]:
    """Those written in Python that code which reads such attributes can reach from `torch.ops`."""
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
    names = {(space, name) for space, name, key in entries if key in _KEYS and space != "aten"}
    return sorted((space, *name.partition(".")[::2]) for space, name in names)


def kernel_of(op: OpOverload, device: str) -> Kernel | None:
    """None if it is no function written in Python."""
    if op.name() in OPDEFS:
        return kernel_of_definition(OPDEFS[op.name()], device)
    # A new thread has no modes, and no profiler that we would displace.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_registered_kernel, op, device.upper()).result()


def code_behind(name: str) -> object:
    """What the operator of that name runs now. It is quick enough to ask before each step."""
    if (definition := OPDEFS.get(name)) is not None:
        formula = definition._setup_context_fn, definition._backward_fn
        return *(kernel_of_definition(definition, device) for device in _DEVICES), *formula
    if not (registrations := torch._C._dispatch_dump(name)):
        return None
    return _cached_kernels(torch._library.utils.lookup_op(name), registrations)


@functools.lru_cache(maxsize=256)
def _cached_kernels(op: OpOverload, _registrations: str) -> tuple[Kernel | None, ...]:
    return tuple(kernel_of(op, device) for device in _DEVICES if serves(op, device))


def closure_of(function: Callable[..., Any]) -> dict[str, Any]:
    cells = function.__closure__ or ()
    return dict(zip(function.__code__.co_freevars, (c.cell_contents for c in cells), strict=True))


def kernel_of_definition(definition: CustomOpDef, device: str) -> Kernel:
    kernels = definition._backend_fns
    if device in definition._disabled_kernel or not {device, None} & kernels.keys():
        return definition._init_fn
    return _unwrapped(kernels[device if device in kernels else None])


def _unwrapped(kernel: Kernel) -> Kernel:
    """Without the layers by which torch.library keeps the compiler out."""
    while isinstance(kernel, FunctionType) and kernel.__code__.co_filename.endswith(_WRAPPERS):
        closure = closure_of(kernel)
        kernel = closure["fn" if "fn" in closure else "func"]
    return kernel


class _EnteredError(Exception):
    pass


def _registered_kernel(op: OpOverload, key: str) -> Kernel | None:
    """Only the dispatcher holds what `Library.impl` was given, so we begin a call and stop it."""
    entered: list[FrameType] = []

    def stop(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            entered.append(frame)
            raise _EnteredError

    parameters = op._schema.arguments
    args = [_any_value(parameter) for parameter in parameters if not parameter.kwarg_only]
    kwargs = {p.name: _any_value(p) for p in parameters if p.kwarg_only}
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key):
        return None
    kernel = torch.library.get_kernel(op, key)
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    # A collection would enter other code first.
    collects = gc.isenabled()
    gc.disable()
    sys.setprofile(stop)
    try:
        kernel.call_boxed(keys, *args, **kwargs)
    except Exception:
        pass
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()
    return _called_in(entered[0], args, kwargs) if entered else None


def _called_in(frame: FrameType, args: list[object], kwargs: dict[str, object]) -> Kernel | None:
    """The frame's function, with what a method or a partial had bound to it."""
    functions = (f for f in gc.get_referents(frame) if isinstance(f, FunctionType))
    if (function := next((f for f in functions if f.__code__ is frame.f_code), None)) is None:
        return None
    names, more_args, more_kwargs, values = inspect.getargvalues(frame)
    positional = [values[name] for name in names[: frame.f_code.co_argcount]]
    positional += values.get(more_args or "", ())
    ours = {id(arg): index for index, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
    bound = next((i - ours[id(v)] for i, v in enumerate(positional) if id(v) in ours), 0)
    unfilled = names[min(bound + len(args), frame.f_code.co_argcount) :]
    keywords = {name: values[name] for name in unfilled} | values.get(more_kwargs or "", {})
    keywords = {name: value for name, value in keywords.items() if name not in kwargs}
    return functools.partial(_unwrapped(function), *positional[:bound], **keywords)


def _any_value(parameter: Any) -> object:
    kind = parameter.real_type.kind()
    return torch.empty(0) if kind == "TensorType" else _ANY_VALUE.get(kind, 0)
