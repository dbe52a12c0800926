"""Finds what a capture depends on, so that a change to it is never ignored.

No Python runs in a step, so whatever the model and the loss read from Python is baked into the
program. Before each step we walk all that they can reach: module attributes, closures, defaults and
the globals that their code names. Plain values become constants, and a change to one needs another
capture. Tensors become named state.
"""

import functools
import itertools
import sys
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tugline._base.source import is_framework, is_library, names_read_by, uses_in
from tugline._base.torch_private import (
    MODULE_CHILDREN,
    MODULE_HOOKS,
    MODULE_TENSORS,
    DisableTorchFunctionSubclass,
    FakeTensor,
    backward_hooks_of,
)
from tugline._base.torch_private.library import code_behind, operators_named_by

_PLAIN = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_MEMBERS = (*MODULE_TENSORS, MODULE_CHILDREN)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
# Marks a tensor that a forward pass stored. Later passes may branch on it, as on a constant.
KEPT_BY_FORWARD = "_tugline_is_kept"


@dataclass
class Dependencies:
    constants: dict[str, object] = field(default_factory=dict)
    # The key is the first path to the tensor, which for the model's own is its state_dict key.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    modules: list[nn.Module] = field(default_factory=list)
    # These are the paths at which a capture left a fake tensor behind.
    leaked_fakes: list[str] = field(default_factory=list)
    # These are the objects that the walk visited, and the names in their code, as in `Uses`.
    objects: list[Any] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    added_to: set[str] = field(default_factory=set)

    def differences(self, other: "Dependencies") -> list[str]:
        missing = object()
        return [
            path
            for path in {**self.constants, **other.constants}
            if (self.constants.get(path, missing),) != (other.constants.get(path, missing),)
        ]


class DependencyTracker:
    def __init__(self, model: nn.Module, loss_fn: object) -> None:
        self._model = model
        self._loss_fn = loss_fn
        # On objects other than modules, the walk follows only attributes that visited code names.
        self._attributes = {"forward", "backward", "setup_context", "vjp", "__call__"}
        self._written: set[str] = set()
        self._added_to: set[str] = set()
        # These find the bodies of custom operators, which only the dispatcher can reach.
        self._followed: dict[str, Callable[[], object]] = {}

    def follow(self, path: str, find: Callable[[], object]) -> None:
        self._followed[path] = find

    def follows(self, path: str) -> bool:
        return path in self._followed

    def scan(self, batch_leaves: Mapping[str, Any]) -> Dependencies:
        # A scan reads no tensor's values, so it must not trigger access hooks.
        with DisableTorchFunctionSubclass():
            return self._scan(batch_leaves)

    def _scan(self, batch_leaves: Mapping[str, Any]) -> Dependencies:
        while True:
            known = len(self._attributes) + len(self._written)
            for op in operators_named_by(self._attributes):
                self.follow(op.name(), functools.partial(code_behind, op.name()))
            walk = _Walk(self._attributes, self._written, self._added_to)
            walk.members("", self._model)
            walk.visit("", self._model)
            walk.visit("loss_fn", self._loss_fn)
            for path, leaf in batch_leaves.items():
                walk.visit(path, leaf)
            for path, find in self._followed.items():
                walk.visit(path, find())
            if len(self._attributes) + len(self._written) == known:
                walk.found.constants["torch's settings"] = torch_settings()
                return walk.found


def leaves_key(batch_leaves: Mapping[str, Any]) -> tuple[object, ...]:
    """Equal keys mean that a scan would find the same, as long as the leaves are alive."""
    return tuple(
        (path, type(leaf), leaf if type(leaf) in _PLAIN else id(leaf))
        for path, leaf in batch_leaves.items()
    )


def torch_settings() -> Hashable:
    """Returns the global settings that change which ops a forward pass calls."""
    return (
        torch.get_default_dtype(),
        *(torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cpu", "cuda")),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )


@functools.lru_cache(maxsize=256)
def _own_bases(kind: type) -> tuple[type, ...]:
    """Returns the base classes that neither torch nor Python defines."""
    files = {b: getattr(sys.modules.get(b.__module__), "__file__", None) for b in kind.__mro__}
    return tuple(
        base
        for base, file in files.items()
        if base.__module__ != "builtins" and not (file and is_framework(file))
    )


@functools.lru_cache(maxsize=256)
def _read_by_torch(kind: type) -> frozenset[str]:
    """The walk skips torch's code, which reads attributes such as a dropout's `p`."""
    members = (m for base in kind.__mro__ for m in vars(base).values())
    codes = (member.__code__ for member in members if isinstance(member, FunctionType))
    return frozenset().union(*(uses_in(c).read for c in codes if is_framework(c.co_filename)))


class _Walk:
    def __init__(self, attributes: set[str], written: set[str], added_to: set[str]) -> None:
        self.found = Dependencies(read=attributes, written=written, added_to=added_to)
        self._attributes = attributes
        self._unread = written - attributes
        # Each entry holds its object, so that no id is reused.
        self._seen: dict[int, tuple[str, object]] = {}

    def members(self, prefix: str, module: nn.Module) -> None:
        """Names parameters and buffers before any other path can reach them."""
        attributes = vars(module)
        for group in MODULE_TENSORS:
            for name, tensor in attributes[group].items():
                self.visit(prefix + name, tensor)
        for name, child in attributes[MODULE_CHILDREN].items():
            if child is not None:
                self.members(f"{prefix}{name}.", child)

    def visit(self, path: str, value: Any) -> None:
        constants, kind = self.found.constants, type(value)
        if kind in _PLAIN:
            constants[path] = kind, value
            return
        if kind in (tuple, list) and _PLAIN.issuperset(map(type, value)):
            constants[path] = tuple(value)
            self.found.objects.append(value)
            return
        if (seen := self._seen.get(id(value))) is not None:
            constants[path] = seen[0]
            return
        self._seen[id(value)] = path, value
        constants[path] = kind
        if isinstance(value, Tensor):
            self._tensor(path, value)
            return

        self.found.objects.append(value)
        if isinstance(value, nn.Module):
            self._module(path, value)
        elif isinstance(value, dict):
            self._each(path, value, "{}[{!r}]")
        elif isinstance(value, tuple | list | set | frozenset | deque):
            self._each(path, dict(enumerate(value)), "{}[{}]")
        elif isinstance(value, np.ndarray):
            constants[path] = value.dtype, value.shape, zlib.crc32(value.tobytes())
        elif isinstance(value, FunctionType):
            self._function(path, value)
        elif isinstance(value, MethodType):
            self._each(path, {"self": value.__self__, "method": value.__func__})
        elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, type):
            constants[path] = value
            self.visit(f"{path}.__self__", value.__self__)  # This covers `square = Square.apply`.
        elif isinstance(value, functools.partial):
            self._each(path, {"func": value.func, "args": value.args, "keywords": value.keywords})
        elif isinstance(value, staticmethod | classmethod | property):
            self.visit(path, value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type):
            self._class(path, value)
        elif isinstance(value, ModuleType):
            if not is_library(getattr(value, "__file__", None) or "<frozen "):
                self._named_attributes(path, vars(value))
        else:
            self._object(path, value)

    def _each(self, path: str, items: Mapping[Any, Any], form: str = "{}.{}") -> None:
        for key, value in list(items.items()):
            self.visit(form.format(path, key), value)

    def _named_attributes(self, path: str, attributes: Mapping[str, Any]) -> None:
        for name in [k for k in attributes if k in self._attributes or k in self._unread]:
            self._variable(path, name, attributes[name])

    def _variable(self, path: str, name: str, value: object) -> None:
        if name not in self._unread or not self._is_irrelevant(name, value):
            self.visit(f"{path}.{name}", value)

    def _is_irrelevant(self, name: str, value: Any) -> bool:
        """Whether a variable that the code only writes, such as a counter, can be ignored."""
        if type(value) is Tensor:
            return name not in self.found.added_to
        items = value.values() if type(value) is dict else value if type(value) is list else [value]
        return _PLAIN.issuperset(map(type, items))

    def _tensor(self, path: str, tensor: Tensor) -> None:
        if type(tensor) is FakeTensor:
            self.found.leaked_fakes.append(path)
        elif isinstance(tensor, _LAZY) or tensor.is_nested:
            self.found.tensors[path] = tensor
        else:
            self.found.tensors[path] = tensor
            strides = tensor.stride() if tensor.layout == torch.strided else None
            self.found.constants[path] = tensor.dtype, tensor.shape, strides, tensor.requires_grad
            if KEPT_BY_FORWARD in vars(tensor):
                self.found.constants[f"the value of {path}"] = tensor.item()
            if hooks := backward_hooks_of(tensor):
                self._each(f"{path} hooks", hooks)

    def _module(self, path: str, module: nn.Module) -> None:
        self.found.modules.append(module)
        attributes, constants = vars(module), self.found.constants
        prefix = f"{path}." if path else ""
        for group in _MEMBERS:
            for name, member in attributes[group].items():
                if prefix + name not in constants:
                    self.visit(prefix + name, member)
        module_kind: type = type(module)
        for name in itertools.filterfalse(_BOOKKEEPING.__contains__, attributes):
            value = attributes[name]
            is_irrelevant = name in self._unread and self._is_irrelevant(name, value)
            if is_irrelevant and name not in _read_by_torch(module_kind):
                continue
            # Most values are plain, and this runs before every step.
            if (kind := type(value)) in _PLAIN:
                constants[prefix + name] = kind, value
            else:
                self.visit(prefix + name, value)
        for hooks in MODULE_HOOKS:
            if attributes[hooks]:
                self.visit(prefix + hooks, attributes[hooks])
        if id(type(module)) not in self._seen:
            self.visit(f"{prefix}__class__", type(module))

    def _function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        self.found.constants[path] = code
        # A decorator of torch's, such as no_grad, holds the function that it wraps.
        if is_framework(code.co_filename):
            self.visit(f"{path}.__wrapped__", getattr(function, "__wrapped__", None))
            return
        uses = uses_in(code)
        self._attributes |= uses.read
        self.found.written |= uses.written
        self.found.added_to |= uses.added_to
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                contents = cell.cell_contents
            except ValueError:
                contents = None
            self._variable(path, name, contents)
        if not is_library(code.co_filename):
            self.visit(f"{path}.__defaults__", function.__defaults__)
            self.visit(f"{path}.__kwdefaults__", function.__kwdefaults__)
            for name in names_read_by(code)[0]:
                self._variable(path, name, function.__globals__.get(name))

    def _class(self, path: str, kind: type) -> None:
        self.found.constants[path] = kind
        for base in _own_bases(kind):
            self._named_attributes(f"{path}<{base.__name__}>", vars(base))

    def _object(self, path: str, value: object) -> None:
        slots = getattr(type(value), "__slots__", ())
        attributes = {name: getattr(value, name, None) for name in slots}
        attributes.update(getattr(value, "__dict__", {}))
        if type(value).__hash__ not in (None, object.__hash__) and not attributes:
            self.found.constants[path] = value
        self._named_attributes(path, attributes)
        self.visit(f"{path}.__class__", type(value))
