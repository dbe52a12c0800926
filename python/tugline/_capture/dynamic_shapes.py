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
from tugline._base.torch_private.symbolic import ShapeEnv, new_symbol
from tugline._capture.batch import Axis, Batch, Shape
from tugline._capture.recorder import Recorder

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
        shape = self._example | {axis: made[name][1] for axis, name in self.names.items()}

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
        return Domain(self.sizes.shape_env, self._example, self.names, self.symbols)


class Domain:
    """The shapes for which a trace would make the same choices as it did for its example."""

    def __init__(
        self,
        env: ShapeEnv,
        example: dict[Axis, int],
        names: dict[Axis, str],
        symbols: dict[str, Any],
    ) -> None:
        self._example, self._symbols = example, symbols
        self.names = names
        # The names of the dimensions that Python has read as plain numbers.
        self.specialised = {name for name, s in symbols.items() if env.replace(s).is_number}
        self.ranges = {symbol: env.var_to_range[symbol] for symbol in symbols.values()}
        conditions = [guard.expr for guard in env.guards]
        conditions += [sympy.Eq(symbol, env.replace(symbol)) for symbol in symbols.values()]
        if any(not each.free_symbols <= self.ranges.keys() for each in conditions):
            raise UnsupportedError("it ties a size of an input to one that depends on the data")
        self.conditions = list(dict.fromkeys(conditions))
        self.admits = functools.lru_cache(_CACHED_SHAPES)(self._admits)

    def _admits(self, shape: Shape) -> bool:
        values: dict[Any, int] = {}
        for axis, size in shape:
            symbol = self._symbols[self.names[axis]] if axis in self.names else None
            if size != (self._example[axis] if symbol is None else values.setdefault(symbol, size)):
                return False
        is_in_range = all(max(r.lower, 2) <= values[s] <= r.upper for s, r in self.ranges.items())
        return is_in_range and all_hold(self.conditions, values)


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
