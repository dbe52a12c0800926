"""The variables that Python on a rank changes, and that the caller must see and keep.

Their values, and the states of Python's and NumPy's generators, are pickled into one tensor. It
passes through the calls that use it, and comes back as a result of the step. The rest of the
program must not bake those values in, so a capture sees proxies in their place.
"""

import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import NeedsPythonError
from tugline._base.torch_private import DisableTorchFunction, FakeTensor
from tugline._capture.eager import objects
from tugline._capture.eager.misses import Kind, Miss
from tugline._capture.eager.objects import Namespace
from tugline._capture.eager.withheld import Proxy, WithheldObject
from tugline._capture.python_randomness import GLOBAL, comparable, set_state, state_of
from tugline._capture.recorder import Recorder

_FIRST_CAPACITY = 1 << 14
_GROWTH = 8
_DEEPEST_CONTAINER = 4


@dataclass(frozen=True, eq=False)
class Slot:
    namespace: Namespace
    name: str
    # The code changes the object, which others may hold too, and assigns no new one.
    is_in_place: bool

    @property
    def value(self) -> Any:
        return objects.get(self.namespace, self.name)

    def put(self, value: Any) -> None:
        objects.put(self.namespace, self.name, value)


class Hidden(Proxy):
    """Other threads get the value itself."""

    __slots__ = ("_hidden", "_variable")

    def __init__(self, name: str, value: Any) -> None:
        self._variable, self._hidden = name, value

    def _use(self, name: str) -> Any:
        if Recorder.current() is not None:
            raise NeedsPythonError(f"it uses {self._variable}, which Python changes in each step")
        return getattr(self._hidden, name)

    def __reduce__(self) -> Any:
        return WithheldObject, (Kind.STATE,)


class Carried:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.tensor = torch.zeros(_FIRST_CAPACITY, dtype=torch.uint8, device="cpu")
        # While they are hidden, this has what each slot held at first.
        self.placeholders: list[Any] = []
        # A step puts its result here, under the key 0.
        self.results: dict[int, Tensor] = {}
        self._sent: list[Any] = []

    def add(self, owner: Any, name: str | None, lasting: list[Any]) -> bool:
        """Carries a variable, or with no name all that hold `owner`, if `lasting` objects do.

        Returns whether any is carried now.
        """
        if name is None:
            found = [
                Slot(objects.namespace_of(holder, key), key, is_in_place=True)
                for holder in lasting
                for key, value in objects.variables_of(holder).items()
                if _holds(value, owner, _DEEPEST_CONTAINER)
            ]
        elif any(_shares_variable(each, owner, name) for each in lasting):
            found = [Slot(objects.namespace_of(owner, name), name, is_in_place=False)]
        else:
            return False
        for slot in found:
            if self.index_of(slot.namespace, slot.name) is None:
                self.slots = [*self.slots, slot]
        return bool(found)

    def index_of(self, namespace: Namespace, name: str) -> int | None:
        same = (i for i, x in enumerate(self.slots) if x.namespace is namespace and x.name == name)
        return next(same, None)

    def grow(self, size: int) -> None:
        self.tensor = torch.zeros(size * _GROWTH, dtype=torch.uint8, device="cpu")

    def pack(self) -> bool:
        """Puts the current values into `tensor`. Returns False if it has had to grow."""
        self._sent = [*map(state_of, GLOBAL)]
        values = [slot.value for slot in self.slots]
        try:
            packed = pack(self._sent, values, len(self.tensor), may_detach=True)
        except Miss as miss:
            self.grow(miss.detail)
            self.pack()
            return False
        # An access hook would fetch the old value, which is of no use.
        with torch.inference_mode(False), DisableTorchFunction():
            self.tensor.copy_(packed)
        return True

    def unpack(self) -> None:
        if not self.results:
            return
        states, values = unpack(self.results.pop(0))
        for generator, sent, state in zip(GLOBAL, self._sent, states, strict=True):
            if comparable(state) != comparable(sent):
                set_state(generator, state)
        for slot, value in zip(self.slots, values, strict=True):
            slot.put(_updated(slot.value, value) if slot.is_in_place else value)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """No proxy can pass for None or for a missing variable, so those stay."""
        if self.placeholders:
            yield
            return
        before = [(slot, slot.value) for slot in self.slots]
        self.placeholders = [
            value if value is None or value is objects.Deleted else Hidden(slot.name, value)
            for slot, value in before
        ]
        try:
            for slot, placeholder in zip(self.slots, self.placeholders, strict=True):
                slot.put(placeholder)
            yield
        finally:
            self.placeholders = []
            for slot, value in before:
                slot.put(value)


def pack(states: list[Any], values: list[Any], capacity: int, may_detach: bool) -> Tensor:
    file = io.BytesIO()
    _Pickler(file, may_detach).dump((states, values))
    if (size := file.tell()) > capacity:
        raise Miss(Kind.CAPACITY, size)
    return torch.frombuffer(bytearray(file.getvalue().ljust(capacity, b"\0")), dtype=torch.uint8)


def unpack(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    states, values = pickle.loads(tensor.cpu().numpy().tobytes())
    return states, values


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, may_detach: bool) -> None:
        super().__init__(file)
        self._may_detach = may_detach

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, FakeTensor):
            return NotImplemented
        # Later code of the same pass might send a gradient through it.
        if value.requires_grad and not self._may_detach:
            raise Miss(Kind.RESULT, [])
        dense = value.detach().clone()
        with DisableTorchFunction():
            return dense.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _shares_variable(lasting: Any, owner: Any, name: str) -> bool:
    """Several functions may use one global or one cell."""
    return lasting is owner or (
        type(lasting) is type(owner)
        and name in objects.variables_of(lasting)
        and objects.namespace_of(lasting, name) is objects.namespace_of(owner, name)
    )


def _holds(value: Any, wanted: Any, levels: int) -> bool:
    if value is wanted or levels == 0:
        return value is wanted
    items: Iterable[Any] = ()
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
    return any(_holds(item, wanted, levels - 1) for item in items)


def _updated(old: Any, new: Any) -> Any:
    """Returns `old` with the contents of `new`, or else `new`."""
    contents = objects.contents_of(new) if type(old) is type(new) else None
    if contents is None or getattr(old, "shape", None) != getattr(new, "shape", None):
        return new
    if isinstance(old, dict):
        contents[1::2] = [_updated(dict.get(old, key), value) for key, value in new.items()]
    objects.fill(old, contents)
    return old
