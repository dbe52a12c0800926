"""Records symbolic sizes: a batch's dynamic dimensions, and data-dependent sizes as of `x[mask]`.

During capture each is a symbol, whose hint is its value on the example batch. In the program it is
a 0-d tensor, and arithmetic on it becomes ops.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from tugline._base.errors import UnsupportedError
from tugline._base.torch_private import OpOverload, enable_python_dispatcher, tree_leaves
from tugline._base.torch_private.symbolic import (
    AssumingShapeEnv,
    expression_of,
    python_type_of,
)
from tugline._capture.blocks import Message
from tugline._capture.op_recorder import OpRecorder
from tugline._capture.pytrees import tensors_in

aten = torch.ops.aten

# By the name of sympy's or torch's function.
_UNARY = {
    "Not": aten.logical_not.default,
    "Abs": aten.abs.default,
    "OpaqueUnaryFn_sqrt": aten.sqrt.default,
}
_BINARY = {
    "Add": aten.add.Tensor,
    "Mul": aten.mul.Tensor,
    "Max": aten.maximum.default,
    "Min": aten.minimum.default,
    "And": aten.logical_and.default,
    "Or": aten.logical_or.default,
    "Equality": aten.eq.Tensor,
    "Unequality": aten.ne.Tensor,
    "LessThan": aten.le.Tensor,
    "GreaterThan": aten.ge.Tensor,
    "StrictLessThan": aten.lt.Tensor,
    "StrictGreaterThan": aten.gt.Tensor,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), aten.floor_divide.default),
    **dict.fromkeys(("Mod", "PythonMod"), aten.remainder.Tensor),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), aten.pow.Tensor_Tensor),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), aten.div.Tensor),
}
_CASTS = {"ToFloat": torch.float64, "TruncToInt": torch.int64}

_ASSUMED_A_SIZE = "it relies on a size that depends on the data, and {} holds no longer"


class Sizes:
    """The symbols of one capture."""

    def __init__(self, recorder: OpRecorder, fake_mode: Any) -> None:
        self._recorder = recorder
        # torch's caches keep a shape environment alive, which must not keep the recorder.
        place = weakref.WeakMethod(recorder.place)
        self.shape_env = AssumingShapeEnv(fake_mode, lambda: (place() or str)())
        self._backed = self.shape_env.backed_var_to_val
        self._unbacked = self.shape_env.real_tensor_prop_unbacked_vals
        self._tensors: dict[Any, Tensor] = {}
        # The ids of the fake tensors that were computed from sizes.
        self.arithmetic: set[int] = set()
        # For each variable that passes a size to an op, its value on the example.
        self.numbers: dict[int, Any] = {}
        # The same variables with their symbolic values.
        self.symbolic: dict[int, SymInt | SymFloat | SymBool] = {}
        # Each variable that follows from the dynamic dimensions alone, with its expression.
        self.of_dynamic_dims: dict[int, Any] = {}
        # The dynamic sizes that `squeeze` was asked to drop if they are 1.
        self.squeezed: set[Any] = set()
        # Whether floats computed from dynamic dimensions may round differently than in Python.
        self.may_round = False
        # For these symbols, one trace serves the lengths on both sides of `n` in `x[-n:]`.
        self.window_symbols: set[Any] = set()

    def with_dynamic_dims(self, infer: Callable[[], Any]) -> Any:
        """Without the Python dispatcher, some of torch's kernels specialise a symbolic size. It
        is on only here, below autograd. Above, it would decompose dropout and batch norm.
        """
        if not self._backed:
            return infer()
        with enable_python_dispatcher():
            return infer()

    def with_new_symbols(self, infer: Callable[[], Any]) -> Any:
        self.shape_env.may_grow = True
        try:
            return infer()
        finally:
            self.shape_env.may_grow = False

    def settle_rank(self, op: OpOverload, arguments: dict[str, Any]) -> None:
        """torch assumes without a guard that a symbol is above 1, and `squeeze` depends on that."""
        if op.overloadpacket in (aten.squeeze, aten.squeeze_):
            shape, dims = arguments["self"].shape, arguments.get("dim")
            for dim in range(len(shape)) if dims is None or not shape else tree_leaves(dims):
                size = shape[dim]
                if size != 1 and isinstance(size, SymInt) and self._is_dynamic(expression_of(size)):
                    self.squeezed.add(expression_of(size))

    def spans_windows(self, size: int | SymInt) -> bool:
        symbols = expression_of(size).free_symbols if isinstance(size, SymInt) else set()
        return bool(symbols) and symbols <= self.window_symbols

    def _is_dynamic(self, expression: Any) -> bool:
        """Whether it follows from the batch's dynamic dimensions, and not from the data."""
        return bool(expression.free_symbols <= self._backed.keys())

    def learn(self, results: Any) -> list[tuple[Any, Tensor, int]]:
        """Gives each new symbol its example value, and returns it with its tensor and dimension."""
        new: list[tuple[Any, Tensor, int]] = []
        for tensor in tensors_in(results):
            for dim, size in enumerate(tensor.shape):
                symbol = expression_of(size) if isinstance(size, SymInt) else None
                is_known = symbol in self._unbacked or symbol in self._backed
                if symbol is not None and symbol.is_Symbol and not is_known:
                    shape = self._recorder.examples.run(lambda values: values[0].shape, [tensor])
                    self.shape_env.set_real_tensor_prop_unbacked_vals(symbol, shape[dim])
                    new.append((symbol, tensor, dim))
        return new

    def measure(self, symbol: Any, tensor: Tensor, dim: int) -> None:
        """Records the op that reads a symbol's value at run time."""
        recorder = self._recorder
        with recorder.unrecorded():
            self._tensors[symbol] = torch.empty((), dtype=torch.int64, device="cpu")
        recorder.append(
            {
                "type": "tugline::size",
                "arguments": [{"variable": recorder.table.variable(tensor)}, {"integer": dim}],
                "results": [recorder.table.result(self._tensors[symbol])],
                "writes": [],
            }
        )
        self._note(symbol, self._tensors[symbol])

    def example(self, number: SymInt | SymFloat | SymBool) -> Any:
        expression = expression_of(number).xreplace(self._unbacked).xreplace(self._backed)
        # Any remaining symbol is a stride or an offset, which no op is given.
        expression = expression.xreplace(dict.fromkeys(expression.free_symbols, 0))
        return python_type_of(number)(expression)

    def example_of(self, variable: int) -> float:
        """The example's value of a variable in `of_dynamic_dims`."""
        value = self.of_dynamic_dims[variable].xreplace(self._backed)
        return float(bool(value) if getattr(value, "is_Boolean", False) else value)

    def evaluator(self, values: Mapping[Any, int]) -> Callable[[Any], Any]:
        """Returns a function that gives a number's value, or None if `values` lack a symbol."""

        @functools.cache
        def of_expression(expression: Any, kind: Any) -> Any:
            value = expression.xreplace(values)
            return None if getattr(value, "free_symbols", None) else kind(value)

        def evaluate(number: Any) -> Any:
            if not isinstance(number, SymInt | SymFloat | SymBool):
                return number
            return of_expression(expression_of(number), python_type_of(number))

        return evaluate

    def variable(self, number: SymInt | SymFloat | SymBool) -> Message:
        must_be_exact = isinstance(number, SymFloat) and not self.may_round
        if must_be_exact and expression_of(number).free_symbols & self._backed.keys():
            raise UnsupportedError("sympy may reorder arithmetic on floats, which changes bits")
        variable = self._recorder.table.variable(self.compute(expression_of(number)))
        self.numbers[variable], self.symbolic[variable] = self.example(number), number
        return {"variable": variable}

    def depends_on_data(self, size: int | SymInt) -> bool:
        symbols = expression_of(size).free_symbols if isinstance(size, SymInt) else ()
        return not self._unbacked.keys().isdisjoint(symbols)

    def guard_assumptions(self) -> None:
        assumed, self.shape_env.assumed = self.shape_env.assumed, []
        for condition, place in assumed:
            # Code that needs a size as a number has fixed it at the example's.
            is_count = condition.is_Equality and any(x.is_number and x > 1 for x in condition.args)
            reason = _ASSUMED_A_SIZE.format(condition)
            self._recorder.append_guard(
                self.compute(condition), b"\1", reason, place, is_open_ended=bool(is_count)
            )

    def compute(self, expression: Any) -> Tensor:
        """Records the ops that evaluate `expression` at run time."""
        if expression in self._tensors:
            return self._tensors[expression]
        result = self._compute(expression)
        self._note(expression, result)
        return result

    def _note(self, expression: Any, tensor: Tensor) -> None:
        if self._is_dynamic(expression):
            self.of_dynamic_dims[self._recorder.table.variable(tensor)] = expression

    def _compute(self, expression: Any) -> Tensor:
        if expression.is_Integer:
            return self._call(aten.scalar_tensor.default, int(expression), dtype=torch.int64)
        if expression.is_Number:
            return self._call(aten.scalar_tensor.default, float(expression), dtype=torch.float64)
        name = type(expression).__name__
        if name not in _UNARY | _BINARY | _CASTS:
            raise UnsupportedError(
                f"it computes {expression} from sizes that depend on the data. Compute that with "
                "tensors, as from mask.sum()"
            )
        operands = [self.compute(operand) for operand in expression.args]
        if name in _CASTS or name == "IntTrueDiv":
            dtype = _CASTS.get(name, torch.float64)
            operands = [self._call(aten._to_copy.default, x, dtype=dtype) for x in operands]
        if name in _BINARY:
            return functools.reduce(functools.partial(self._call, _BINARY[name]), operands)
        return self._call(_UNARY[name], *operands) if name in _UNARY else operands[0]

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Tensor:
        with self._recorder.unrecorded():
            result: Tensor = self._recorder.record(op, args, kwargs, op)
        self.arithmetic.add(id(result))
        return result
