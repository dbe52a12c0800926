"""Describes the parts of a function that runs as Python, as a rank is sent them.

The function may call modules that are compiled. Those calls divide it into segments, which may lie
on different stages. So each segment is an op that runs the function from its start, on copies of
its objects: earlier calls return what the compiled modules gave, and the next call ends the run.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tugline._capture.eager.objects import Changes
from tugline._capture.eager.withheld import WithheldTensor


@dataclass(frozen=True)
class Modes:
    """The thread's settings that a call inherits."""

    has_gradients: bool
    autocast: torch.dtype | None
    device: str

    @classmethod
    def now(cls, device: str) -> "Modes":
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return cls(torch.is_grad_enabled(), autocast, device)

    @contextmanager
    def entered(self) -> Iterator[None]:
        is_on = self.autocast is not None
        with torch.set_grad_enabled(self.has_gradients):
            if Modes.now(self.device) == self:
                yield
                return
            with torch.autocast(self.device, self.autocast, enabled=is_on):
                yield


@dataclass(frozen=True)
class Operand:
    """A tensor or a number that a message from the caller names."""

    dtype: torch.dtype
    sizes: tuple[int, ...] = ()
    is_on_host: bool = True
    is_number: bool = False
    is_state: bool = False
    is_parameter: bool = False
    requires_grad: bool = False
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Output:
    dtype: torch.dtype
    # A dynamic size is a position among the op's tensors, and a dimension or None for its value.
    sizes: tuple[int | tuple[int, int | None], ...]
    # The dimensions, from the outermost in memory.
    order: tuple[int, ...]
    requires_grad: bool = False

    def sizes_for(self, tensors: Sequence[Tensor]) -> list[int]:
        def size(position: int, dim: int | None) -> int:
            return int(tensors[position]) if dim is None else tensors[position].shape[dim]

        return [each if isinstance(each, int) else size(*each) for each in self.sizes]

    def holding(self, value: Tensor | None, tensors: Sequence[Tensor], device: str) -> Tensor:
        """Later ops rely on the strides, and on memory that nothing else uses."""
        sizes = self.sizes_for(tensors)
        copy = torch.empty_permuted(sizes, self.order, dtype=self.dtype, device=device)
        return copy.zero_() if value is None else copy.copy_(value.detach().to_dense())


@dataclass
class Outcome:
    """How a segment ended."""

    message: bytes
    # The line on which it calls a compiled module, or None if the function has returned.
    place: str | None
    outputs: list[Tensor] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)
    # The function returns floats or arrays, which will hardly be the same twice.
    has_values: bool = False
    # It returns objects that it has made, other than pytrees.
    has_objects: bool = False


@dataclass
class Segment:
    token: str
    modes: Modes
    # These give the function with its arguments, and then each compiled module's result.
    messages: list[bytes]
    # At capture the last outcome is not yet known.
    expected: list[Outcome]
    operands: dict[int, Operand]
    # The operands that are the op's first tensors. The seed and the carried variables follow.
    given: list[int]
    written: list[int]
    # A module that one of these lines calls is not compiled. With True, none inside it is either.
    python_lines: Mapping[str, bool]
    compiles_modules: bool
    has_seed: bool
    # For each carried variable in reach: its slot, its owner, its name, and whether to set it.
    slots: list[tuple[int, int, str, bool]] | None
    is_outermost: bool
    leaves_out_objects: bool
    outputs: list[Output] = field(default_factory=list)

    @functools.cached_property
    def withheld(self) -> dict[int, Tensor]:
        return {
            index: WithheldTensor.of(
                index,
                each.sizes,
                each.is_state,
                dtype=each.dtype,
                device="cpu" if each.is_on_host else self.modes.device,
            )
            for index, each in self.operands.items()
            if index not in self.given
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "withheld"}
