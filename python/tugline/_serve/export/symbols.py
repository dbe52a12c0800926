"""Turns the `Domain` of a trace into what an export stores: ranges, guards and output sizes."""

from typing import Any

import sympy  # type: ignore[import-untyped]
from torch import SymInt

from tugline._base.torch_private.symbolic import bound_sympy, expression_of
from tugline._capture.blocks import Message
from tugline._capture.dynamic_shapes import DynamicDims, all_hold
from tugline._capture.recorder import Recorder
from tugline._serve.export.sizes import Point

SIZES_REFUSED = "the model was exported for sizes with "


class Constraints:
    """What a finished forward pass requires of its dynamic dimensions, by their names."""

    def __init__(self, dims: DynamicDims, may_merge: bool) -> None:
        self._dims, domain, symbols = dims, dims.domain(), dims.symbols
        self.specialised = domain.specialised
        # For each dimension that must equal an earlier one, the name of that one.
        self.same_as = _equal_dims(dims, domain.conditions) if may_merge else {}
        ranges = domain.ranges
        for name, first in self.same_as.items():
            ranges[symbols[first]] &= ranges[symbols[name]]
        self.bounds: dict[str, tuple[int, int | None]] = {}
        for name, symbol in symbols.items():
            lower, upper = ranges[symbol].lower, ranges[symbol].upper
            # A slice of a table is contiguous only if it takes all of it. That size needs a
            # program of its own, which the search adds beyond a bound.
            if {sympy.Ne(symbol, upper), sympy.Ne(upper, symbol)} & set(domain.conditions):
                upper -= 1
                ranges[symbol] = type(ranges[symbol])(lower, upper)
            if name not in self.same_as:
                self.bounds[name] = int(lower), int(upper) if upper < 2**31 else None
        merged = {symbols[name]: symbols[first] for name, first in self.same_as.items()}
        conditions = dict.fromkeys(each.xreplace(merged) for each in domain.conditions)
        # These conditions do not follow from the bounds.
        self.conditions = [each for each in conditions if not _always_holds(each, ranges)]

    def append_guards(self, recorder: Recorder) -> range:
        """Records a guard for each condition, and returns the indices of the new ops."""
        start = len(recorder.ops)
        for condition in self.conditions:
            recorder.append_guard(self._dims.sizes.compute(condition), b"\1", "", "")
            recorder.ops[-1]["arguments"][2] = {"text": SIZES_REFUSED + self.text(condition)}
        return range(start, len(recorder.ops))

    def allow(self, point: Point) -> bool:
        return all_hold(self.conditions, {self._dims.symbols[k]: point[k] for k in self.bounds})

    def text(self, condition: Any) -> str:
        named = condition.xreplace({s: sympy.Symbol(k) for k, s in self._dims.symbols.items()})
        return f"{named.lhs} {named.rel_op} {named.rhs}" if named.is_Relational else str(named)

    def size_of(self, size: int | SymInt) -> Message:
        """Returns the `Size` of messages/export.proto."""
        env = self._dims.sizes.shape_env
        expression = (
            env.simplify(expression_of(size)) if isinstance(size, SymInt) else sympy.S(size)
        )
        if expression.is_number:
            return {"fixed": int(expression)}
        for name, symbol in self._dims.symbols.items():
            if env.replace(symbol) == expression:
                return {"free": self.same_as.get(name, name)}
        return {}


def _equal_dims(dims: DynamicDims, conditions: list[Any]) -> dict[str, str]:
    """Finds dimensions that are equal in the example, and that the model has compared."""
    same_as: dict[str, str] = {}
    for name, symbol in dims.symbols.items():
        for first, other in dims.symbols.items():
            if first == name:
                break
            joint = [each for each in conditions if each.free_symbols == {symbol, other}]
            size = dims.values[name]
            unequal = ({other: size, symbol: 2 * size}, {other: 2 * size, symbol: size})
            if size == dims.values[first] and not all(all_hold(joint, each) for each in unequal):
                same_as[name] = same_as.get(first, first)
                break
    return same_as


def _always_holds(condition: Any, ranges: dict[Any, Any]) -> bool:
    if not condition.free_symbols:
        return bool(condition)
    try:
        return bool(bound_sympy(condition, ranges).lower == sympy.true)
    except (AttributeError, KeyError, NotImplementedError):  # torch has no rule for some function.
        return False
