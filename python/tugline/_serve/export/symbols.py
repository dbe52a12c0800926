"""The free sizes of one capture for export, and what the model has assumed of them."""

from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import SymInt, Tensor

from tugline._base.errors import UnsupportedError
from tugline._base.torch_private.symbolic import bound_sympy, expression_of, new_symbol
from tugline._capture.blocks import Message
from tugline._capture.recorder import Recorder
from tugline._capture.step import Feeds
from tugline._serve.export.model import Tensors
from tugline._serve.export.sizes import Dim, Point

SIZES_REFUSED = "the model was exported for sizes with "


class Symbols:
    def __init__(self, inputs: Tensors, names: dict[Dim, str]) -> None:
        self._inputs = inputs
        self._names = names
        self.point = {name: inputs[key].shape[dim] for (key, dim), name in names.items()}
        # While it is captured.
        self.numbers: dict[str, SymInt] = {}
        self._symbols: dict[str, Any] = {}
        # The rest is known after `settle`. The sizes that Python has taken as numbers.
        self.pinned: set[str] = set()
        # Each size that has to equal an earlier one.
        self.same_as: dict[str, str] = {}
        self.bounds: dict[str, tuple[int, int | None]] = {}
        # What the bounds do not say.
        self.conditions: list[Any] = []

    def feeds(self, recorder: Recorder, mode: Any) -> Feeds:
        """A size is measured at the first input that has it."""
        self._recorder = recorder
        self._sizes = recorder.sizes(mode)
        self._sizes.may_round = True
        env = self._sizes.symbols
        for index, (name, size) in enumerate(self.point.items()):
            self._symbols[name], self.numbers[name] = new_symbol(env, f"size{index}", size)
        feeds = []
        places: dict[str, tuple[Tensor, int]] = {}
        for key, example in self._inputs.items():
            free = {dim: name for (each, dim), name in self._names.items() if each == key}
            shape = [self.numbers[free[d]] if d in free else n for d, n in enumerate(example.shape)]
            with recorder.unrecorded():
                feed = torch.empty(shape, dtype=example.dtype, device="cpu")
            feeds.append(recorder.table.new_feed(f"input {key}", example, feed))
            places = {name: (feed, dim) for dim, name in free.items()} | places
        for name, symbol in self._symbols.items():
            self._sizes.measure(symbol, *places[name])
        return feeds

    def settle(self, may_tie: bool) -> range:
        """After the forward pass. Adds the guards, and says which ops those are."""
        env, symbols = self._sizes.symbols, self._symbols
        self.pinned = {name for name, symbol in symbols.items() if env.replace(symbol).is_number}
        conditions = [guard.expr for guard in env.guards]
        conditions += [sympy.Eq(symbol, env.replace(symbol)) for symbol in symbols.values()]
        if any(not each.free_symbols <= set(symbols.values()) for each in conditions):
            raise UnsupportedError("it ties a size of an input to one that depends on the data")
        if may_tie:
            self._tie(conditions)
        ranges = {symbol: env.var_to_range[symbol] for symbol in symbols.values()}
        for name, first in self.same_as.items():
            ranges[symbols[first]] &= ranges[symbols[name]]
        for name, symbol in symbols.items():
            lower, upper = ranges[symbol].lower, ranges[symbol].upper
            if name not in self.same_as:
                self.bounds[name] = int(lower), int(upper) if upper < 2**31 else None
        tied = {symbols[name]: symbols[first] for name, first in self.same_as.items()}
        conditions = list(dict.fromkeys(each.xreplace(tied) for each in conditions))
        self.conditions = [each for each in conditions if not _always_holds(each, ranges)]

        start = len(self._recorder.ops)
        for condition in self.conditions:
            self._recorder.append_guard(self._sizes.compute(condition), b"\1", "", "")
            self._recorder.ops[-1]["arguments"][2] = {"text": SIZES_REFUSED + self.text(condition)}
        return range(start, len(self._recorder.ops))

    def _tie(self, conditions: list[Any]) -> None:
        """Sizes that are equal here, and that the model has compared, are taken for one."""
        for name, symbol in self._symbols.items():
            for first, other in self._symbols.items():
                if first == name:
                    break
                joint = [each for each in conditions if each.free_symbols == {symbol, other}]
                size = self.point[name]
                if size == self.point[first] and not all(
                    each.xreplace({other: sympy.Integer(a), symbol: sympy.Integer(b)})
                    for each in joint
                    for a, b in ((size, 2 * size), (2 * size, size))
                ):
                    self.same_as[name] = self.same_as.get(first, first)
                    break

    def allow(self, point: Point) -> bool:
        values = {self._symbols[name]: sympy.Integer(point[name]) for name in self.bounds}
        try:
            return all(each.xreplace(values) == sympy.true for each in self.conditions)
        except ZeroDivisionError:
            return False

    def text(self, condition: Any) -> str:
        named = condition.xreplace({s: sympy.Symbol(name) for name, s in self._symbols.items()})
        return f"{named.lhs} {named.rel_op} {named.rhs}" if named.is_Relational else str(named)

    def size_of(self, size: int | SymInt) -> Message:
        """The `Size` of messages/serving.proto."""
        env = self._sizes.symbols
        expression = (
            env.simplify(expression_of(size)) if isinstance(size, SymInt) else sympy.S(size)
        )
        if expression.is_number:
            return {"fixed": int(expression)}
        for name, symbol in self._symbols.items():
            if env.replace(symbol) == expression:
                return {"free": self.same_as.get(name, name)}
        return {}


def _always_holds(condition: Any, ranges: dict[Any, Any]) -> bool:
    if not condition.free_symbols:
        return bool(condition)
    try:
        return bool(bound_sympy(condition, ranges).lower == sympy.true)
    except (AttributeError, KeyError, NotImplementedError):  # It has no rule for some function.
        return False
