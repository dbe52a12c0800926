"""Keeps objects and their copies alike, over messages that go back and forth.

A message is a pickle of a value, and of the changes to shared objects since the last message. An
object is shared once a message has held it. Tensors and symbolic numbers are left out: they are
the operands, which both sides number in the order in which messages first name them.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from torch import SymFloat, SymInt, Tensor

from tugline._capture.eager import objects
from tugline._capture.eager.objects import Changes, Watcher

PersistentId = Callable[[object], int | None]
PicklerFactory = Callable[[io.BytesIO, PersistentId], pickle.Pickler]

_IMMUTABLE = {str, bytes, tuple, frozenset, CodeType}


class Exchange:
    def __init__(self, make_pickler: PicklerFactory) -> None:
        self.objects: list[Any] = []
        self.operands: list[Any] = []
        self._make_pickler = make_pickler
        # An object's persistent id is twice its index. An operand's is one more.
        self._ids: dict[int, int] = {}
        self._watcher = Watcher()

    def knows(self, value: object) -> bool:
        """Whether it is an operand or a shared object."""
        return id(value) in self._ids

    def send_anew(self, operands: Iterable[Tensor]) -> None:
        """Has the next message take those for new tensors."""
        for tensor in operands:
            self._ids.pop(id(tensor), None)

    def changes(self) -> Changes:
        return self._watcher.changes()

    def forget_changes(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._watcher.watch(index, self.objects[index])

    def dumps(self, value: object, changes: Changes) -> bytes:
        file = io.BytesIO()
        pickler = self._make_pickler(file, self._persistent_id)
        pickler.dump((value, changes))
        self.forget_changes(changes)
        self._share(dict(pickler.memo.copy().values()))
        return file.getvalue()

    def loads(self, message: bytes, new_operand: Callable[[int], Any]) -> Any:
        def load(number: int) -> Any:
            index, is_operand = divmod(number, 2)
            if is_operand and index == len(self.operands):
                self._add_operand(new_operand(index))
            return (self.operands if is_operand else self.objects)[index]

        unpickler = _Unpickler(message, load)
        value, changes = unpickler.load()
        for index, changed in changes.items():
            owner = self.objects[index]
            for name, new in changed.items():
                if name is None:
                    objects.fill(owner, new)
                else:
                    objects.put(objects.namespace_of(owner, name), name, new)
        self.forget_changes(changes)
        self._share(unpickler.memo.copy())
        return value

    def _persistent_id(self, value: object) -> int | None:
        # `isinstance` would count as a use of an array of the batch.
        if id(value) not in self._ids and issubclass(type(value), Tensor | SymInt | SymFloat):
            self._add_operand(value)
        return self._ids.get(id(value))

    def _add_operand(self, operand: object) -> None:
        if not isinstance(operand, int | float):
            self._ids[id(operand)] = 2 * len(self.operands) + 1
        self.operands.append(operand)

    def _share(self, memo: dict[int, Any]) -> None:
        """Both sides' memos have the same objects under the same keys."""
        first = len(self.objects)
        self.objects += [memo[key] for key in range(len(memo))]
        known, watch = self._ids, self._watcher.watch
        for index, value in enumerate(self.objects[first:], first):
            if type(value) not in _IMMUTABLE and id(value) not in known:
                known[id(value)] = 2 * index
                watch(index, value)


class PlainPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, persistent_id: PersistentId) -> None:
        self._identify = persistent_id
        super().__init__(file)

    def persistent_id(self, value: object) -> int | None:
        return self._identify(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, message: bytes, load: Callable[[int], Any]) -> None:
        super().__init__(io.BytesIO(message))
        self._load = load

    def persistent_load(self, number: int) -> Any:
        return self._load(number)
