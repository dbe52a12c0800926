"""Pickles a function that runs as Python, with whatever it can reach."""

import io
import pickle
from types import FunctionType
from typing import Any

import torch

from tugline._capture.arrays import FedArray
from tugline._capture.eager.exchange import PersistentId
from tugline._capture.eager.misses import Kind
from tugline._capture.eager.withheld import WithheldObject
from tugline._capture.pickling import CodePickler
from tugline._capture.python_randomness import set_state, state_of


class MessagePickler(CodePickler):
    """A model may hold a lock or a file that the function never uses, so those are withheld."""

    def __init__(
        self, file: io.BytesIO, persistent_id: PersistentId, names: set[str], device: str
    ) -> None:
        """`names` are the attributes that the model's and the loss's code reads."""
        self._identify = persistent_id
        super().__init__(file, {*names}, device)

    def persistent_id(self, value: object) -> int | None:
        return self._identify(value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FedArray:
            return value.for_a_rank() or (WithheldObject, (Kind.ARRAY,))
        if isinstance(value, torch.Generator):
            # Its own way would make an operand of its state.
            return torch.Generator, (value.device,), state_of(value), None, None, set_state
        try:
            reduced = super().reducer_override(value)
            if reduced is not NotImplemented or isinstance(value, type | FunctionType):
                return reduced
            reducer = self.dispatch_table.get(type(value))
            return reducer(value) if reducer else value.__reduce_ex__(self.proto)
        except (TypeError, RuntimeError, pickle.PicklingError):
            return WithheldObject, (Kind.OBJECT, type(value).__name__)
