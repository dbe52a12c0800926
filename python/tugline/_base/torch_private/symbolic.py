"""torch's symbolic shapes. Import this late, because it loads sympy and dynamo."""

from collections.abc import Callable
from typing import Any

from torch import SymBool, SymFloat, SymInt
from torch._dynamo.source import ConstantSource as _ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic as _DimDynamic
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.value_ranges import bound_sympy

from tugline._base.torch_private import FakeTensorMode


class AssumingShapeEnv(ShapeEnv):
    """Answers what it cannot prove from the example's values, and logs each such assumption."""

    def __init__(self, mode: FakeTensorMode, place: Callable[[], str]) -> None:
        super().__init__(allow_scalar_outputs=False)
        mode.shape_env, self._place = self, place
        # Whether an op may now return a size that depends on the data.
        self.may_grow = False
        # Each assumed condition, with the user's line.
        self.assumed: list[tuple[Any, str]] = []

    @property
    def allow_dynamic_output_shape_ops(self) -> bool:
        return self.may_grow

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        before = self.num_deferred_runtime_asserts
        holds = super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)
        if self.num_deferred_runtime_asserts > before:
            self.assumed.append((orig_expr, self._place()))
        return bool(holds)

    def _log_real_tensor_propagation(self, orig_expr: Any, unsound_result: Any) -> None:
        """torch warns of each assumption, which our guards make sound."""


def new_symbol(env: ShapeEnv, name: str, size: int) -> tuple[Any, Any]:
    """Declares a dynamic dimension with that example size. Returns its sympy symbol and SymInt."""
    symbol = env.create_symbol(size, _ConstantSource(name), _DimDynamic.DYNAMIC)
    return symbol, env.create_symintnode(symbol, hint=size)


def expression_of(number: SymInt | SymFloat | SymBool) -> Any:
    return number.node.expr


def python_type_of(number: SymInt | SymFloat | SymBool) -> Any:
    return number.node.pytype
