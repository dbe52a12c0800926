"""The operator by which a program calls Python. A node imports this when an op needs it."""

import pickle
import traceback
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tugline._base.source import location, quote
from tugline._base.torch_private import autograd_dispatch, tree_leaves, version_of
from tugline._capture.pickling import LoadedFunction

# On a GPU rank, the first op gets host copies of its tensors.
OP_TYPE = "tugline_python::call"
GPU_OP_TYPE = "tugline_python::call_on_gpu"

# The key is the address of the handle's memory.
_retained: dict[int, object] = {}


@dataclass(frozen=True)
class Layout:
    """The layout that the program expects of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape}"


@dataclass(frozen=True)
class Input:
    """Marks a result that is one of the call's inputs, changed in place."""

    index: int


@dataclass
class Signature:
    """What capture learnt about a call. Indices refer to the op's list of tensors."""

    name: str
    requires_grad: list[bool]
    autocast: torch.dtype | None
    # If the results are gradients, None means zeros.
    gives_gradients: bool
    function_has_tensors: bool
    written: list[int]
    # Each leaf of the result is a Layout, an Input or a plain value.
    results: list[Any]
    # This type of device gives the call its autocast, and holds its results.
    device: str = "cpu"
    # The function expects these tensors on the host, wherever the program has them.
    on_host: tuple[int, ...] = ()


def retain(value: object) -> Tensor:
    """Returns a handle tensor, and keeps `value` alive while the program holds that handle."""
    handle = torch.zeros((), dtype=torch.uint8)
    _retained[handle.data_ptr()] = value
    weakref.finalize(handle.untyped_storage(), _retained.pop, handle.data_ptr()).atexit = False
    return handle


def retained(handle: Tensor) -> Any:
    if handle.data_ptr() not in _retained:
        raise RuntimeError("a backward callback must run in the process that ran its forward pass")
    return _retained[handle.data_ptr()]


def detached(tensors: list[Tensor], signature: Signature) -> list[Tensor]:
    """Returns aliases, so that autograd inside a callback leaves the program's tensors alone."""
    own = (t.data.cpu() if i in signature.on_host else t.data for i, t in enumerate(tensors))
    return [t.requires_grad_(flag) for t, flag in zip(own, signature.requires_grad, strict=True)]


def write_back(tensors: list[Tensor], detached: list[Tensor], written: Iterable[int]) -> None:
    """Copies back each written tensor that the callback got as a host copy."""
    for index in written:
        if tensors[index].device != detached[index].device:
            tensors[index].data.copy_(detached[index].data)


def invoke(
    function: LoadedFunction, arguments: bytes, tensors: list[Tensor], signature: Signature
) -> Any:
    autocast = signature.autocast
    with torch.no_grad(), torch.autocast(signature.device, autocast, enabled=autocast is not None):
        return function.call(arguments, tensors)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return str(Layout(tuple(value.shape), (), value.dtype))
    return str(value) if isinstance(value, Layout) else repr(value)


def as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that it can use autograd, and its errors name the user's line."""

    def kernel(*arguments: Any) -> Any:
        with autograd_dispatch():
            try:
                return function(*arguments)
            except BaseException as error:
                explained = _explain(error)
        # This is outside the `except`, so that no traceback keeps the step's tensors alive.
        del arguments
        raise explained

    return kernel


def _call(
    function: Tensor, arguments: Tensor, signature: Tensor, tensors: list[Tensor]
) -> list[Tensor]:
    body = _loaded(signature, pickle.loads)
    if isinstance(body, Signature):
        return _run(function, arguments, body, tensors)
    # A segment of a function that runs as Python, or its gradient, holds its own code.
    results: list[Tensor] = body.run(tensors)
    return results


def _run(
    function: Tensor, arguments: Tensor, signature: Signature, given: list[Tensor]
) -> list[Tensor]:
    tensors = detached(given, signature)
    if signature.function_has_tensors:
        body = LoadedFunction(_bytes(function), tensors)
    else:
        body = _loaded(function, lambda data: LoadedFunction(data, []))
    leaves = tree_leaves(invoke(body, _bytes(arguments), tensors, signature))

    for index, tensor in enumerate(tensors):
        if version_of(tensor) and index not in signature.written:
            raise RuntimeError(
                f"{signature.name} changes {describe(tensor)} in place, and did not declare that "
                "or do it when it was captured"
            )
    write_back(given, tensors, signature.written)
    if len(leaves) != len(signature.results):
        raise RuntimeError(
            f"{signature.name} gave {len(leaves)} results, and {len(signature.results)} when it "
            "was captured"
        )
    results = []
    for number, (leaf, expected) in enumerate(zip(leaves, signature.results, strict=True)):
        if not _fits(leaf, expected, tensors, signature):
            raise RuntimeError(
                f"result {number} of {signature.name} is {describe(leaf)}, and was captured as "
                f"{describe(expected)}; only the contents of tensors may depend on the data"
            )
        if isinstance(expected, Layout):
            results.append(_copy(leaf, expected, signature.device))
    return results


def _fits(leaf: object, expected: object, tensors: list[Tensor], signature: Signature) -> bool:
    if isinstance(expected, Input):
        return leaf is tensors[expected.index]
    if not isinstance(expected, Layout):
        return not isinstance(leaf, Tensor) and bool(leaf == expected)
    if isinstance(leaf, Tensor):
        return (leaf.shape, leaf.dtype) == (expected.shape, expected.dtype)
    return leaf is None and signature.gives_gradients


def _copy(result: Tensor | None, layout: Layout, device: str) -> Tensor:
    """Later ops rely on the strides, and on memory that neither NumPy nor an input shares."""
    if result is not None and result.dtype == torch.uint8 and result.data_ptr() in _retained:
        return result
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
    return copy.zero_() if result is None else copy.copy_(result.detach())


def _bytes(constant: Tensor) -> bytes:
    return constant.numpy().tobytes()


def _loaded(constant: Tensor, load: Callable[[bytes], Any]) -> Any:
    """Caches the loaded object on the program's own tensor, so that it dies with the program."""
    if "loaded" not in vars(constant):
        vars(constant)["loaded"] = load(_bytes(constant))
    return vars(constant)["loaded"]


def _explain(error: BaseException) -> Exception:
    """C++ sees only the name of an exception's class and its text."""
    place = location(reversed(list(traceback.walk_tb(error.__traceback__))))
    kind: type[Exception] = type(type(error).__name__, (Exception,), {})
    return kind(f"{error}, at {place}{quote(place)}" if place else str(error))


_SCHEMA = "(Tensor function, Tensor arguments, Tensor signature, Tensor[] tensors) -> Tensor[]"
_library = torch.library.Library("tugline_python", "DEF")
for _name in (OP_TYPE, GPU_OP_TYPE):
    _library.define(_name + _SCHEMA)
    _library.impl(_name, as_kernel(_call), "CompositeExplicitAutograd")
