"""Makes symbols of a batch's sizes that change, and says for which values a capture holds."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import SymInt, Tensor

from tugline._base.errors import UnsupportedError
from tugline._base.torch_private.symbolic import ShapeEnv, new_symbol
from tugline._capture.batch import Axis, Shape

_REMEMBERED_SHAPES = 1024


class Domain:
    """The shapes of piece for which a capture's every choice would be the same."""

    def __init__(self, sizes: dict[Axis, Any], conditions: Sequence[Any]) -> None:
        # Each is a symbol or a number.
        self._sizes = sizes
        self._conditions = conditions
        self.admits = functools.lru_cache(_REMEMBERED_SHAPES)(self._admits)

    def _admits(self, shape: Shape) -> bool:
        values: dict[Any, Any] = {}
        for axis, size in shape:
            known = self._sizes[axis]
            if (
                values.setdefault(known, sympy.Integer(size)) if known.is_Symbol else known
            ) != size:
                return False
        # In order, because one may divide by what an earlier one keeps from 0.
        return all(condition.xreplace(values) == sympy.true for condition in self._conditions)


class FreeSizes:
    def __init__(
        self, symbols: ShapeEnv, shape: Shape, free: Collection[Axis], rows: Collection[Axis]
    ) -> None:
        """The axes in `rows` share a symbol, which the capture may fix."""
        self._symbols, self._rows = symbols, rows
        self._sizes: dict[Axis, int | SymInt] = dict(shape)
        self._expressions: dict[Axis, Any] = {axis: sympy.Integer(size) for axis, size in shape}
        first_of_rows: Axis | None = None
        for index, (axis, size) in enumerate(shape):
            # torch treats the sizes 0 and 1 apart.
            if axis not in free or size <= 1:
                continue
            if axis in rows and first_of_rows is not None:
                self._expressions[axis] = self._expressions[first_of_rows]
                self._sizes[axis] = self._sizes[first_of_rows]
                continue
            first_of_rows = axis if axis in rows else first_of_rows
            self._expressions[axis], self._sizes[axis] = new_symbol(symbols, f"size{index}", size)

    def stand_in(self, path: str, example: Tensor, device: torch.device) -> Tensor:
        dims = range(example.dim())
        sizes = [self._sizes[Axis(path, dim)] for dim in dims]
        strides = [self._sizes.get(Axis(path, dim, is_stride=True)) for dim in dims]
        if None in strides:
            return torch.empty(sizes, dtype=example.dtype, device=device)
        return torch.empty_strided(sizes, strides, dtype=example.dtype, device=device)  # type: ignore[arg-type]

    def symbol(self, path: str, dim: int) -> Any:
        """None if that size is fixed."""
        expression = self._expressions[Axis(path, dim)]
        return expression if expression.is_Symbol else None

    def domain(self) -> Domain:
        env = self._symbols
        free = {axis: e for axis, e in self._expressions.items() if e.is_Symbol}
        lengths = [s for axis, s in free.items() if not axis.is_stride and axis not in self._rows]
        if any(env.replace(symbol).is_number for symbol in lengths):
            raise UnsupportedError("it needs a size that changes as a Python number")
        conditions = []
        for symbol in free.values():
            bounds = env.var_to_range[symbol]
            # Unevaluated, or sympy would drop what it assumes of a size.
            conditions.append(sympy.Ge(symbol, max(bounds.lower, 2), evaluate=False))
            if bounds.upper.is_Integer:
                conditions.append(sympy.Le(symbol, bounds.upper))
        conditions += [guard.expr for guard in env.guards]
        conditions += [sympy.Eq(symbol, env.replace(symbol)) for symbol in free.values()]
        if any(not condition.free_symbols <= set(free.values()) for condition in conditions):
            raise UnsupportedError("it ties a size of the batch to one that depends on the data")
        return Domain(self._expressions, list(dict.fromkeys(conditions)))
