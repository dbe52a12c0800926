"""Computes real values for fake tensors, for code that reads them or has no fake kernel."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from tugline._base.torch_private import (
    OpOverload,
    device_of,
    schema_of,
    storage_id,
    tree_leaves,
    tree_map_only,
)
from tugline._capture.pytrees import tensors_in

Result = TypeVar("Result")


@dataclass
class GradientCall:
    """A backward callback, which can be run again on other gradients."""

    # It gives a tensor or None for each result of the op.
    run: Callable[[list[Tensor]], list[Tensor | None]]
    inputs: list[Tensor]
    # The positions of the incoming gradients among the inputs.
    gradients: list[int]


class Examples:
    """Logs a capture's calls. When a value is needed, it replays only the calls behind that value,
    on copies of the batch and the state.
    """

    def __init__(self, device: torch.device) -> None:
        self._gpus = [device] if device.type == "cuda" else []
        # Each is a function, its positional and keyword arguments, and its fake results.
        self.calls: list[tuple[Callable[..., Any], Any, Any, Any]] = []
        # This loads the values of an input that does not hold them itself.
        self.value_of: Callable[[Tensor], Tensor] = lambda origin: origin
        # The key is the id of the call's op.
        self.gradient_calls: dict[int, GradientCall] = {}
        self._replayed: set[int] = set()
        # The key is the id of a fake tensor, which the recorder keeps alive.
        self._origins: dict[int, Callable[[], Tensor]] = {}
        self._values: dict[int, Tensor] = {}

    def starts_as(self, fake: Tensor, origin: Callable[[], Tensor]) -> None:
        self._origins[id(fake)] = origin

    def forget_calls_from(self, count: int) -> None:
        del self.calls[count:]
        self._replayed = {index for index in self._replayed if index < count}

    def forget_values(self) -> None:
        self._values, self._replayed = {}, set()

    def know(self, fakes: Any, values: Any) -> None:
        for fake, value in zip(tree_leaves(fakes), tree_leaves(values), strict=True):
            if isinstance(fake, Tensor) and isinstance(value, Tensor):
                self._values[id(fake)] = value

    def run(self, function: Callable[[list[Tensor]], Result], inputs: Sequence[Tensor]) -> Result:
        """Calls `function` on the values that the fake `inputs` have at this point of capture."""
        # A new thread has none of the capture's modes, hooks and dispatch settings.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._run, function, inputs).result()

    def _run(self, function: Callable[[list[Tensor]], Result], inputs: Sequence[Tensor]) -> Result:
        with torch.random.fork_rng(devices=self._gpus):
            self._replay(self._calls_behind(inputs))
            values = [self._value(fake) for fake in inputs]
            try:
                return function(values)
            except Exception:
                # The error may be specific to this batch, or lie in a branch that it does not take.
                with suppress(Exception):
                    return function([_dummy(v) if v.is_floating_point() else v for v in values])
                raise

    def _calls_behind(self, inputs: Sequence[Tensor]) -> list[int]:
        """Returns the calls that compute `inputs`, and those that must read before one writes."""
        needed = _storages(inputs)
        written = set(needed)
        chosen = []
        for index in reversed(range(len(self.calls))):
            if index in self._replayed:
                continue
            function, args, kwargs, results = self.calls[index]
            reads = _storages((args, kwargs))
            may_write = not isinstance(function, OpOverload) or schema_of(function).is_mutable
            if needed & _storages(results) or reads & (needed if may_write else written):
                chosen.append(index)
                needed |= reads
                written |= reads if may_write else set()
        return chosen[::-1]

    def _replay(self, indices: list[int]) -> None:
        for function, args, kwargs, results in (self.calls[index] for index in indices):
            # A failed call's results get dummy values. The real step will report the failure.
            with suppress(Exception):
                args, kwargs = tree_map_only(Tensor, self._value, (args, kwargs))
                self.know(results, function(*args, **kwargs))
        self._replayed.update(indices)

    def _value(self, fake: Tensor) -> Tensor:
        device, value = device_of(fake), self._values.get(id(fake))
        if value is None:
            origin = self._origins.get(id(fake))
            given = self.value_of(origin()).detach() if origin else _dummy(fake)
            value = given.to(device, copy=True)
        elif value.dim() > 0 or value.dtype != torch.uint8:
            # A callback may have made it on the host. A handle is skipped, to keep its address.
            value = value.to(device)
        self._values[id(fake)] = value
        return value


def _storages(tree: object) -> set[int]:
    return set(map(storage_id, tensors_in(tree)))


def _dummy(like: Tensor) -> Tensor:
    value = torch.zeros(like.shape, dtype=like.dtype, device=device_of(like))
    return value.uniform_(0.25, 0.75) if value.is_floating_point() else value
