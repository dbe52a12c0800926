"""Pickles the user's functions for nodes, which never import the user's files."""

import functools
import importlib
import io
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

import cloudpickle
import torch
from torch import Tensor

from tugline._base.source import is_library, names_read_by
from tugline._base.torch_private import OpOverload, OpOverloadPacket, library, schema_of

_CACHED_FUNCTION = type(functools.cache(print))
# This is the argument by which each of cloudpickle's class constructors finds the original.
_TRACKING_ID = {"_make_skeleton_class": 4, "_make_skeleton_enum": 5}


class FunctionPickler:
    """Pickles a function, and then its arguments, which may refer to its classes and objects."""

    def __init__(self, device: str = "cpu") -> None:
        """Operators that the code calls are pickled with their kernels for that type of device."""
        self._device = device
        # Tensors are left out of the pickles, because each call has new ones.
        self.tensors: list[Tensor] = []
        # This maps the id of each object in the function's pickle to its memo entry.
        self._shared: dict[int, tuple[int, object]] = {}

    def dump_function(self, function: object) -> bytes:
        data, pickler = self._dump(function)
        self._shared = pickler.memo.copy()
        return data

    def dump_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bytes:
        return self._dump((args, kwargs))[0]

    def _dump(self, value: object) -> tuple[bytes, Any]:
        attributes: set[str] = set()
        while True:
            known, file = len(attributes), io.BytesIO()
            operators = [
                _Operator(op, self._device) for op in library.operators_named_by(attributes)
            ]
            pickler = _Pickler(file, self.tensors, self._shared, attributes, self._device)
            pickler.dump((value, operators))
            if len(attributes) == known:
                return file.getvalue(), pickler


class LoadedFunction:
    """An unpickled function. `tensors` replace those that the pickler left out."""

    def __init__(self, function: bytes, tensors: Sequence[Tensor]) -> None:
        unpickler = _Unpickler(function, tensors, {})
        self._function, self._operators = unpickler.load()
        self._shared: Mapping[int, object] = unpickler.memo.copy()

    def call(self, arguments: bytes, tensors: Sequence[Tensor]) -> Any:
        (args, kwargs), operators = _Unpickler(arguments, tensors, self._shared).load()
        for operator in (*self._operators, *operators):
            operator.install()
        return self._function(*args, **kwargs)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, tensors: Sequence[Tensor], shared: Mapping[int, object]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors
        self._shared = shared

    def persistent_load(self, index: int) -> object:
        return self._tensors[index] if index >= 0 else self._shared[~index]


class _Operator:
    """An operator that the code calls as `torch.ops.namespace.name`, and that a node lacks."""

    # This maps each operator that this process defined to the running call's kernel.
    _kernels: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init__(self, op: OpOverload, device: str) -> None:
        self._name = op.name()
        self._schema = str(schema_of(op)).removeprefix(self._name)
        self._kernel = library.kernel_of(op, device)

    def install(self) -> None:
        name, installed = self._name, self._kernels
        if self._kernel is None:
            return
        if name not in installed and not library.is_implemented(name):
            torch.library.define(name, self._schema)
            torch.library.impl(
                name, "CompositeImplicitAutograd", lambda *a, **k: installed[name](*a, **k)
            )
        elif name not in installed:
            return
        installed[name] = self._kernel


def _is_the_users(module: object) -> bool:
    file = getattr(module, "__file__", None)
    if getattr(module, "__package__", None) == cloudpickle.__name__:
        return False  # cloudpickle is a library even on PYTHONPATH.
    if isinstance(file, str):
        return file.endswith(".py") and not is_library(file)
    folders: Sequence[str] = vars(module).get("__path__", ()) if module else ()
    return any(not is_library(f"{folder}/") for folder in folders)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's code by value, and a library's by name."""

    def __init__(self, file: io.BytesIO, attributes: set[str], device: str) -> None:
        super().__init__(file)
        self._device = device
        # A user's module is pickled with only the attributes that pickled code names.
        self._attributes = attributes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle drops the file's name. Version 2 gives the same bytes each time.
            return marshal.loads, (marshal.dumps(value, 2),)
        if isinstance(value, library.CustomOpDef):
            return functools.partial, (library.kernel_of_definition(value, self._device),)
        if isinstance(value, OpOverload | OpOverloadPacket):
            self._attributes |= {"ops", *str(value).split(".")}
            return functools.partial, (_call_operator, str(value))
        if value is torch.ops:
            return getattr, (torch, "ops")
        if isinstance(value, ModuleType) and _is_the_users(value):
            named = {k: v for k, v in vars(value).items() if k in self._attributes}
            return ModuleType, (value.__name__,), named
        if isinstance(value, ModuleType) and value.__name__.startswith("torch."):
            return pkgutil.resolve_name, (value.__name__,)  # Some are not in sys.modules.
        if isinstance(value, _CACHED_FUNCTION) and not is_library(_file_of(value)):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        return NotImplemented

    def _definition(self, value: FunctionType | type) -> Any:
        if isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
            self._attributes |= names_read_by(value.__code__)[1]
        module = sys.modules.get(value.__module__)
        register = (
            _is_the_users(module)
            and value.__module__ not in cloudpickle.list_registry_pickle_by_value()
        )
        if register:
            cloudpickle.register_pickle_by_value(module)
        try:
            reduced = super().reducer_override(value)
        finally:
            if register:
                cloudpickle.unregister_pickle_by_value(module)
        if reduced is not NotImplemented and isinstance(value, FunctionType):
            return _library_function(value) or reduced
        if reduced is NotImplemented or reduced[0].__name__ not in _TRACKING_ID:
            return reduced
        # With the id, loading it on rank 0 would overwrite the methods of the user's own class.
        constructor, arguments, *rest = reduced
        at = _TRACKING_ID[constructor.__name__]
        return constructor, (*arguments[:at], None, *arguments[at + 1 :]), *rest


class _Pickler(CodePickler):
    def __init__(
        self,
        file: io.BytesIO,
        tensors: list[Tensor],
        shared: dict[int, tuple[int, object]],
        attributes: set[str],
        device: str,
    ) -> None:
        super().__init__(file, attributes, device)
        self._shared = shared
        self._tensors = tensors
        self._indices = {id(tensor): index for index, tensor in enumerate(tensors)}

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Tensor):
            return ~self._shared[id(value)][0] if id(value) in self._shared else None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._tensors)
            self._tensors.append(value)
        return self._indices[id(value)]


def _library_function(function: FunctionType) -> Any:
    """A library's closure has no name to import, but it can use its module's own globals."""
    code, name = function.__code__, function.__globals__.get("__name__", "")
    is_imported = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    if not (is_imported and is_library(code.co_filename)) or name == "__main__":
        return None
    cells = dict(enumerate(function.__closure__ or ()))
    filled = {index: cell.cell_contents for index, cell in cells.items() if cell != CellType()}
    state = filled, function.__defaults__, function.__kwdefaults__, vars(function)
    return _function_in, (name, code), state, None, None, _complete_function


def _function_in(module: str, code: CodeType) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _complete_function(function: FunctionType, state: Any) -> None:
    filled, function.__defaults__, function.__kwdefaults__, attributes = state
    vars(function).update(attributes)
    for index, value in filled.items():
        (function.__closure__ or ())[index].cell_contents = value


def _file_of(function: object) -> str:
    return getattr(sys.modules.get(function.__module__), "__file__", None) or ""


def _call_operator(name: str, /, *args: object, **kwargs: object) -> object:
    return attrgetter(name)(torch.ops)(*args, **kwargs)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)
