"""Undoes a captured forward pass's side effects on Python objects, and replays them each step."""

import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

from tugline._base.source import is_framework, is_library, names_read_by
from tugline._capture.dependencies import Dependencies

_CACHED_FUNCTION = type(functools.cache(print))
_SEQUENCES = (list, set, deque)
MISSING: Any = object()


@dataclass
class Change:
    """A change to one entry of a dict, to a cell, or to the contents of a list or a set."""

    container: Any
    key: Any
    old: Any
    new: Any
    # This is the object that holds the container.
    owner: object
    # The code only ever adds to it, so the capture does not depend on its value.
    accumulates: bool = False

    def put(self, value: Any) -> None:
        container = self.container
        if isinstance(container, CellType):
            if value is MISSING:
                del container.cell_contents
            else:
                container.cell_contents = value
        elif isinstance(container, _SEQUENCES):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(value)
        elif value is MISSING:
            container.pop(self.key, None)
        else:
            container[self.key] = value

    def apply(self) -> None:
        now = _contents(self.container, [self.key]).get(self.key, MISSING)
        if isinstance(self.container, list | deque) and _is_same(
            self.new[: len(self.old)], self.old
        ):
            self.container.extend(self.new[len(self.old) :])
        elif self.accumulates and all(type(x) in (int, float) for x in (now, self.old, self.new)):
            self.put(self.new if now == self.old else now + (self.new - self.old))
        else:
            self.put(self.new)


class PythonState:
    """Shallow copies of all that the model and the loss can reach."""

    def __init__(self, dependencies: Dependencies) -> None:
        self._added_to = dependencies.added_to - dependencies.read
        self._read = set(map(id, dependencies.objects))
        self._caches = [(f, f.cache_info().misses) for f in dependencies.objects if _is_cached(f)]
        # Each entry has the container, its owner, the keys that matter, and its contents.
        self._saved: dict[int, tuple[Any, object, set[Any] | None, dict[Any, Any]]] = {}
        names = dependencies.read | dependencies.written
        # Modules come first, so they own any container that a function reaches too.
        for owner in (*dependencies.modules, *dependencies.objects):
            for container, keys in _containers(owner, names):
                if (known := self._saved.get(id(container))) is None:
                    keys = None if keys is None else set(keys)
                    self._saved[id(container)] = container, owner, keys, _contents(container, keys)
                elif known[2] is not None and not isinstance(container, CellType):
                    known[2].update(keys or ())

    def changes(self) -> list[Change]:
        found = []
        for container, owner, keys, before in self._saved.values():
            if _is_untouched(container, before):
                continue
            after = _contents(container, keys)
            for key in (before | after) if keys is None else keys:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if not (_is_same(old, new) if isinstance(container, _SEQUENCES) else old is new):
                    is_log = isinstance(container, list) and id(container) not in self._read
                    adds = is_log or key in self._added_to
                    found.append(Change(container, key, old, new, owner, adds))
        return found

    def restore(self) -> None:
        for change in self.changes():
            change.put(change.old)
        for function, misses in self._caches:
            # The cache may hold fake tensors now.
            if function.cache_info().misses != misses:
                function.cache_clear()


def _is_cached(value: object) -> bool:
    return type(value) is _CACHED_FUNCTION


def _is_untouched(container: Any, before: dict[Any, Any]) -> bool:
    """A quick test for the dicts of modules, of which a deep model has thousands."""
    return (
        type(container) in (dict, OrderedDict)
        and len(container) == len(before)
        and all(map(operator.is_, container.values(), before.values()))
        and all(map(operator.is_, container, before))
    )


def _is_same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))


def _contents(container: Any, keys: Collection[Any] | None) -> dict[Any, Any]:
    if isinstance(container, _SEQUENCES):
        return {None: list(container)}
    if not isinstance(container, CellType):
        return dict(container)
    return {} if container == CellType() else dict.fromkeys(keys or (), container.cell_contents)


def _containers(owner: Any, names: Collection[str]) -> Iterator[tuple[Any, Collection[Any] | None]]:
    """Other threads may change an object too, so only attributes that the code names count."""
    held: list[Any] = []
    if isinstance(owner, (dict, *_SEQUENCES)):
        yield owner, None
    elif isinstance(owner, nn.Module):
        yield vars(owner), None
        held = list(vars(owner).values())
    elif isinstance(owner, FunctionType):
        if not is_framework(owner.__code__.co_filename):
            for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
                yield cell, [name]
                held += _contents(cell, [name]).values()
        if not is_library(owner.__code__.co_filename):
            named = names_read_by(owner.__code__)[0]
            yield owner.__globals__, named
            held += [owner.__globals__.get(name) for name in named]
    elif not isinstance(owner, ModuleType) and type(getattr(owner, "__dict__", None)) is dict:
        yield vars(owner), names
        held = [value for name, value in vars(owner).items() if name in names]
    yield from ((value, None) for value in held if isinstance(value, (dict, *_SEQUENCES)))
