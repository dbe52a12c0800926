"""Traces a batch with dynamic dimensions, for training and for export.

Each dynamic dimension is a symbol. The `Domain` of the trace says for which values it is valid.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import SymInt, Tensor

from tugline._base.errors import UnsupportedError
from tugline._base.torch_private.symbolic import expression_of, new_symbol
from tugline._capture.batch import ROWS, Axis, Batch, Shape
from tugline._capture.recorder import Recorder
from tugline._capture.sizes import Sizes

_CACHED_SHAPES = 1024


class DynamicDims:
    """Declares a capture's feeds, with a symbol for each name in `names`."""

    def __init__(
        self, recorder: Recorder, fake_mode: Any, batch: Batch, names: Mapping[Axis, str]
    ) -> None:
        self.sizes = recorder.sizes(fake_mode)
        env, self._example = self.sizes.shape_env, dict(batch.shape)
        # torch specialises the sizes 0 and 1.
        self.names = {axis: name for axis, name in names.items() if self._example[axis] > 1}
        self.values = {name: self._example[axis] for axis, name in self.names.items()}
        made = {
            name: new_symbol(env, f"size{i}", n) for i, (name, n) in enumerate(self.values.items())
        }
        self.symbols = {name: symbol for name, (symbol, _) in made.items()}
        # The cut of a batch relies on which rows a slice takes.
        self.sizes.window_symbols = {s for name, s in self.symbols.items() if name != ROWS}
        shape = self._example | {axis: made[name][1] for axis, name in self.names.items()}

        shape |= {Axis(p, 0): len(t) for p, t in batch.tensors.items() if p in batch.unsized}

        self.feeds: list[tuple[int, Tensor]] = []
        # Each size is measured on the first feed that has it.
        measured: dict[str | None, tuple[Tensor, int]] = {}
        for path, example in batch.tensors.items():
            with recorder.unrecorded():
                feed = _empty(path, shape, example, recorder.target.place(example.device))
            self.feeds.append(recorder.table.new_feed(path, example, feed))
            own = {self.names.get(Axis(path, dim)): (feed, dim) for dim in range(feed.dim())}
            measured = own | measured
        for name, symbol in self.symbols.items():
            if name in measured:
                self.sizes.measure(symbol, *measured[name])

    def domain(self) -> "Domain":
        """Collects what the trace has assumed so far."""
        return Domain(self.sizes, self._example, self.names, self.symbols)


class Domain:
    """The shapes for which a trace would make the same choices as it did for its example."""

    def __init__(
        self,
        sizes: Sizes,
        example: dict[Axis, int],
        names: dict[Axis, str],
        symbols: dict[str, Any],
    ) -> None:
        env, self._example, self._symbols = sizes.shape_env, example, symbols
        self.names = names
        # The names of the dimensions that Python has read as plain numbers.
        self.specialised = {name for name, s in symbols.items() if env.replace(s).is_number}
        self.ranges = {symbol: env.var_to_range[symbol] for symbol in symbols.values()}
        conditions = [guard.expr for guard in env.guards]
        conditions += [sympy.Eq(symbol, env.replace(symbol)) for symbol in symbols.values()]
        if any(not each.free_symbols <= self.ranges.keys() for each in conditions):
            raise UnsupportedError("it ties a size of an input to one that depends on the data")
        self.conditions = list(dict.fromkeys(conditions))
        self._not_squeezed = [sympy.Ne(size, 1) for size in sizes.squeezed]
        self._may_be_one: set[Any] = set()
        self.admits = functools.lru_cache(_CACHED_SHAPES)(self._admits)

    def values_at(self, shape: Shape) -> dict[Any, int]:
        return {self._symbols[self.names[axis]]: n for axis, n in shape if axis in self.names}

    def covers(self, shape: Shape) -> bool:
        """Whether a trace of that shape would have made the same choices."""
        return self.admits(shape) and 1 not in self.values_at(shape).values()

    def admit_size_one(self, name: str) -> None:
        """The caller vouches for the ops. torch has assumed, with no guard, a size above 1."""
        if name in self._symbols:
            self._may_be_one.add(self._symbols[name])
            self.admits.cache_clear()

    def is_polynomial(self, number: Any, name: str) -> bool:
        """Whether a symbolic number is a polynomial in the dimension of that name."""
        symbol, expression = self._symbols.get(name), expression_of(number)
        return symbol not in expression.free_symbols or bool(expression.is_polynomial(symbol))

    def _admits(self, shape: Shape) -> bool:
        values = self.values_at(shape)
        for axis, size in shape:
            symbol = self._symbols[self.names[axis]] if axis in self.names else None
            if size != (self._example[axis] if symbol is None else values[symbol]):
                return False
        for symbol, bounds in self.ranges.items():
            size = 2 if values[symbol] == 1 and symbol in self._may_be_one else values[symbol]
            if not max(bounds.lower, 2) <= size <= bounds.upper:
                return False
        return all_hold([*self.conditions, *self._not_squeezed], values)


def all_hold(conditions: Iterable[Any], values: Mapping[Any, int]) -> bool:
    """Evaluates conditions on symbols. One that divides by zero does not hold."""
    integers = {symbol: sympy.Integer(value) for symbol, value in values.items()}
    try:
        return all(condition.xreplace(integers) == sympy.true for condition in conditions)
    except ZeroDivisionError:
        return False


def _empty(
    path: str, shape: Mapping[Axis, int | SymInt], example: Tensor, device: torch.device
) -> Tensor:
    dims = range(example.dim())
    sizes = [shape[Axis(path, dim)] for dim in dims]
    strides = [shape.get(Axis(path, dim, is_stride=True)) for dim in dims]
    if None in strides:
        return torch.empty(sizes, dtype=example.dtype, device=device)
    return torch.empty_strided(sizes, strides, dtype=example.dtype, device=device)  # type: ignore[arg-type]
