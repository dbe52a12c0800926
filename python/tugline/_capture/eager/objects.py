"""Reads and writes what is mutable in a Python object, so that a change to a copy can follow."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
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
        return vars(owner)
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


@dataclass
class Snapshot:
    owner: Any
    variables: dict[str, Any]
    contents: Any

    @classmethod
    def of(cls, owner: Any) -> "Snapshot":
        return cls(owner, variables_of(owner), contents_of(owner))

    def changes(self) -> dict[str | None, Any]:
        """Maps each changed variable to its new value, and None to the new contents."""
        before, now = self.variables, variables_of(self.owner)
        found: dict[str | None, Any] = {}
        if before or now:
            found = {name: v for name, v in now.items() if before.get(name, Deleted) is not v}
            found |= {name: Deleted for name in before if name not in now}
        if self.contents is not None and not self._has(contents := contents_of(self.owner)):
            found[None] = contents
        return found

    def _has(self, contents: Any) -> bool:
        if isinstance(self.owner, np.ndarray):
            return bool(comparable(contents) == comparable(self.contents))
        if isinstance(self.owner, GENERATORS):
            return bool(comparable(contents[0]) == comparable(self.contents[0]))
        return [*map(id, contents)] == [*map(id, self.contents)]
