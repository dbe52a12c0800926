"""Tells of each item that is drawn from an iterable, without taking the place of that object."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

# It gets the call that draws the item, makes it, and returns the item.
Hook = Callable[[Callable[[], Any]], Any]

# By the id of an iterable, which its listener keeps alive.
_hooks: dict[int, Hook] = {}
_patched: weakref.WeakSet[type] = weakref.WeakSet()


def add_hook(source: object, hook: Hook) -> None:
    """The class is patched, and not the object, which a DataLoader may have to pickle."""
    _hooks[id(source)] = hook
    if (kind := type(source)) not in _patched:
        _patched.add(kind)
        with suppress(TypeError):  # A class of C cannot be patched, and tells of nothing.
            _patch(kind)


def remove_hook(source: object, hook: Hook) -> None:
    if _hooks.get(id(source)) is hook:
        del _hooks[id(source)]


def _patch(kind: type) -> None:
    is_iterator = hasattr(kind, "__next__")
    name = "__next__" if is_iterator else "__iter__"
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(source: object) -> Any:
        if is_iterator:
            return _draw(source, functools.partial(original, source))
        iterator = original(source)
        return _Iterator(source, iterator) if id(source) in _hooks else iterator

    setattr(kind, name, method)


def _draw(source: object, call: Callable[[], Any]) -> Any:
    hook = _hooks.get(id(source))
    return call() if hook is None else hook(call)


class _Iterator:
    def __init__(self, source: object, iterator: Iterator[Any]) -> None:
        self._tugline_source, self._tugline_iterator = source, iterator

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return _draw(self._tugline_source, self._tugline_iterator.__next__)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tugline_iterator"), name)
