"""Reads and writes what is mutable in a Python object, so that a change to a copy can follow."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from tugline._base.source import is_library, names_read_by
from tugline._capture.python_randomness import GENERATORS, comparable, set_state, state_of

# It holds a variable: the dict of an object's attributes or of a module's globals, or a cell.
Namespace = dict[str, Any] | CellType


class Deleted:
    """The class itself is the new value of a variable that is gone."""


def variables_of(owner: Any) -> dict[str, Any]:
    """Returns an object's attributes, or the cells and the globals of the user's function."""
    if not isinstance(owner, FunctionType):
        has_own = not isinstance(owner, type | ModuleType | Tensor)
        return dict(getattr(owner, "__dict__", ())) if has_own else {}
    if is_library(owner.__code__.co_filename):
        return {}
    known = owner.__globals__
    found = {name: known[name] for name in names_read_by(owner.__code__)[0] if name in known}
    cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
    return found | {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def namespace_of(owner: Any, name: str) -> Namespace:
    if not isinstance(owner, FunctionType):
        attributes: dict[str, Any] = vars(owner)
        return attributes
    names = owner.__code__.co_freevars
    return (owner.__closure__ or ())[names.index(name)] if name in names else owner.__globals__


def get(namespace: Namespace, name: str) -> Any:
    if isinstance(namespace, CellType):
        return Deleted if namespace == CellType() else namespace.cell_contents
    return namespace.get(name, Deleted)


def put(namespace: Namespace, name: str, value: Any) -> None:
    if isinstance(namespace, CellType):
        if value is Deleted:
            del namespace.cell_contents
        else:
            namespace.cell_contents = value
    elif value is Deleted:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def contents_of(owner: Any) -> Any:
    """Returns a shallow copy of a container's items or a generator's state, or else None."""
    if isinstance(owner, dict):
        return [each for pair in dict.items(owner) for each in pair]
    if isinstance(owner, list | set | deque):
        return list(owner)
    if isinstance(owner, np.ndarray):
        return owner.copy()
    return [state_of(owner)] if isinstance(owner, GENERATORS) else None


def fill(owner: Any, contents: Any) -> None:
    if isinstance(owner, GENERATORS):
        set_state(owner, contents[0])
    elif isinstance(owner, np.ndarray):
        owner[...] = contents
    else:
        owner.clear()
        if isinstance(owner, dict):
            for key, value in zip(contents[::2], contents[1::2], strict=True):
                owner[key] = value
        else:
            add: Callable[[Any], None] = owner.update if isinstance(owner, set) else owner.extend
            add(contents)


# For each changed object's index, this maps a variable to its new value, and None to new contents.
Changes = dict[int, dict[str | None, Any]]


class Watcher:
    """Finds what has changed in some objects. Each call on a rank has it look at every dict of
    every module in reach, so its loops are kept tight.
    """

    def __init__(self) -> None:
        # By index, these have a live dict or container, and a copy.
        self._attributes: dict[int, tuple[Any, Any]] = {}
        self._dicts: dict[int, tuple[Any, Any]] = {}
        self._collections: dict[int, tuple[Any, Any]] = {}
        # These have the object itself, and its variables or its state.
        self._functions: dict[int, tuple[Any, Any]] = {}
        self._states: dict[int, tuple[Any, Any]] = {}

    def watch(self, index: int, owner: Any) -> None:
        """Its changes count from now on."""
        own_type: type = type(owner)
        kind = _kind_of(own_type)
        if kind is dict:
            self._dicts[index] = owner, dict.copy(owner)
        elif kind is list:
            self._collections[index] = owner, list(owner)
        elif kind is FunctionType:
            self._functions[index] = owner, variables_of(owner)
        elif kind is np.ndarray:
            self._states[index] = owner, _comparable_state(owner)
        if kind not in (None, FunctionType) and hasattr(owner, "__dict__"):
            self._attributes[index] = vars(owner), vars(owner).copy()

    def changes(self) -> Changes:
        functions = {
            i: (variables_of(each), before) for i, (each, before) in self._functions.items()
        }
        found: Changes = {}
        for index, (now, before) in itertools.chain(self._attributes.items(), functions.items()):
            if (now or before) and not _is_same_dict(now, before):
                found[index] = {k: v for k, v in now.items() if before.get(k, Deleted) is not v}
                found[index] |= {name: Deleted for name in before if name not in now}
        # A change to one of these is a function's variable.
        globals_ = {id(each.__globals__) for each, _ in self._functions.values()}
        for watched, is_same in ((self._dicts, _is_same_dict), (self._collections, _is_same)):
            for index, (owner, before) in watched.items():
                if (owner or before) and not is_same(owner, before) and id(owner) not in globals_:
                    found.setdefault(index, {})[None] = contents_of(owner)
        for index, (owner, before) in self._states.items():
            if _comparable_state(owner) != before:
                found.setdefault(index, {})[None] = contents_of(owner)
        return {index: changed for index, changed in found.items() if changed}


@functools.lru_cache(maxsize=1024)
def _kind_of(kind: type) -> type | None:
    groups: dict[type | None, tuple[type, ...]] = {
        None: (type, ModuleType, Tensor),
        dict: (dict,),
        list: (list, set, deque),
        FunctionType: (FunctionType,),
        np.ndarray: (np.ndarray, *GENERATORS),
    }
    return next((key for key, bases in groups.items() if issubclass(kind, bases)), object)


def _is_same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _is_same_dict(now: Any, before: Any) -> bool:
    return _is_same(dict.values(now), before.values()) and _is_same(dict.keys(now), before)


def _comparable_state(owner: Any) -> Any:
    return comparable(owner if isinstance(owner, np.ndarray) else state_of(owner))
