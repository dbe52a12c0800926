"""Deals with what a forward pass does to Python objects while it is captured."""

import random
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import SymFloat, SymInt, Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from tugline._capture.blocks import variables_in
from tugline._capture.recorder import Recorder
from tugline._errors import UnsupportedError

DRAWS_IN_PYTHON = (
    "it draws from Python's or NumPy's random numbers, and no Python runs in a step, so every "
    "step would get the same draw. Use torch's random functions"
)


class ModuleAttributes:
    """The attributes of some modules before a capture."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._saved: list[list[tuple[dict[str, Any], dict[str, Any]]]] = [
            [(table, dict(table)) for table in (vars(m), m._buffers, m._parameters)]
            for m in modules
        ]

    def take_back_rebound(self, is_read: Callable[[Tensor], bool]) -> list[tuple[Tensor, Tensor]]:
        """Undoes each `self.state = new`, and returns the (state, new) pairs."""
        rebound: list[tuple[Tensor, Tensor]] = []
        for tables in self._saved:
            for is_registered, (table, before) in enumerate(tables):
                for name, old in before.items():
                    new = table.get(name)
                    if not (isinstance(old, Tensor) and isinstance(new, FakeTensor)):
                        continue
                    same_kind = (old.shape, old.dtype) == (new.shape, new.dtype)
                    if same_kind and (is_registered or is_read(old)):
                        rebound.append((old, new))
                        table[name] = old
        return rebound

    def restore(self) -> None:
        """A module that kept a stand-in, as a cache does, gets back all that it had."""
        for tables in self._saved:
            kept = [
                v for table, before in tables for k, v in table.items() if v is not before.get(k)
            ]
            if any(isinstance(leaf, FakeTensor | SymInt | SymFloat) for leaf in tree_leaves(kept)):
                _put_back(tables)

    def restore_all(self) -> None:
        for tables in self._saved:
            _put_back(tables)


def _put_back(tables: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for table, before in tables:
        table.clear()
        table.update(before)


def record_rebinding(recorder: Recorder, state: Tensor, new: Tensor) -> None:
    """Makes `self.state = new` a copy, after the last op that reads the old value."""
    target, source = recorder.table.variable(state), recorder.table.variable(new)
    readers = [
        op
        for op in recorder.ops
        if target in map(recorder.table.storage, variables_in(op["arguments"]))
        or recorder.table.storage(source)
        in map(recorder.table.storage, variables_in(op["results"]))
        or recorder.table.storage(source) in map(recorder.table.storage, op["writes"])
    ]
    last = readers[-1] if readers else recorder.ops[0]
    recorder.ops.append(
        {
            **{key: last[key] for key in ("role", "position", "module", "source")},
            "type": "aten::copy_",
            "arguments": [{"variable": target}, {"variable": source}, {"boolean": False}],
            "writes": [target],
            "results": [],
        }
    )


def refuse_carried_tensors(recorder: Recorder, forward: Callable[[], object], where: str) -> None:
    """A forward pass kept tensors. A cache of constants or a note for the user does no harm, so we
    run it again to see whether it reads any that came from its batch or its weights.
    """
    carried = {i for i in recorder.varying() if "kind" not in recorder.variables[i]}

    first_pass = len(recorder.ops)
    recorder.in_backward = False
    forward()
    second_pass, recorder.ops = recorder.ops[first_pass:], recorder.ops[:first_pass]
    for op in second_pass:
        if carried.intersection(variables_in(op["arguments"])):
            raise UnsupportedError(
                f"it carries a tensor from one call to the next in {where}. Make that a buffer of "
                "fixed shape",
                op["source"],
            )


def python_random_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


@contextmanager
def python_randomness_put_back() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def refuse_python_randomness() -> Iterator[None]:
    before = python_random_states()
    yield
    if python_random_states() == before:
        return
    if threading.active_count() == 1:
        raise UnsupportedError(DRAWS_IN_PYTHON)
    warnings.warn(f"unless another thread drew them: {DRAWS_IN_PYTHON}", stacklevel=2)
