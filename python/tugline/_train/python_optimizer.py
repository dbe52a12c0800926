"""An optimiser that has no C++ form, and whose own `step` therefore runs on each stage."""

import inspect
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tugline._base.errors import ConfigError
from tugline._base.torch_private import optimizer_attributes
from tugline._capture.blocks import Message
from tugline._capture.callback import OP_TYPE
from tugline._capture.custom_ops import extensions_for
from tugline._capture.pickling import FunctionPickler
from tugline._graphs.optimizer import (
    NativeOptimizer,
    ParameterState,
    StageOptimizer,
    entries_of,
    native_kind,
)
from tugline._train.optimizer_step import OptimizerSpec, step
from tugline._train.packed import pack, unpack

_ENTRY = "state"
_DRY_RUN_STEPS = 3


def for_stages(optimizer: Optimizer, is_divided: bool) -> StageOptimizer:
    """`is_divided` says that its parameters may lie on several stages."""
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}"
        )
    if native_kind(optimizer) is not None:
        return NativeOptimizer(optimizer)
    return _PythonOptimizer(optimizer, is_divided)


class _PythonOptimizer(StageOptimizer):
    def __init__(self, optimizer: Optimizer, is_divided: bool) -> None:
        super().__init__(optimizer)
        kind, pickler = type(optimizer), FunctionPickler()
        self.family, self._entries = kind.__name__, [_ENTRY]
        try:
            # LBFGS, for one, needs a closure.
            inspect.signature(kind.step).bind(optimizer)
            self._kind = pickler.dump_function(lambda: kind)
            self._takes_sparse = self._can_step(sparse=True)
            self._takes_dense = not self._takes_sparse or self._can_step(sparse=False)
            together = self._dry_run(sparse=not self._takes_dense)
            apart = (
                self._dry_run(not self._takes_dense, separately=True) if is_divided else together
            )
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"the stages cannot run {kind.__name__}.step(): {type(error).__name__}: {error}"
            ) from error
        if together != apart:
            raise ConfigError(
                f"{kind.__name__} makes one parameter's update depend on the others, and a stage "
                "sees only its own; use stages=1, or clip_grad_norm if clipping is all that it adds"
            )

    def takes_sparse(self, parameter: Tensor) -> bool:
        return self._takes_sparse

    def check_gradients(self, variables: list[Message]) -> None:
        if self._takes_dense:
            return
        for gradient in variables:
            if "parameter" in gradient and not gradient.get("sparse"):
                raise ConfigError(
                    f"{type(self.source).__name__} takes only sparse gradients, and that of "
                    f"{variables[gradient['parameter']]['name']} is dense"
                )

    def fields(self) -> dict[str, Any]:
        return {"kind": "PYTHON", "extensions": extensions_for({OP_TYPE})}

    def state_in(self, values: Sequence[Tensor | None]) -> ParameterState:
        return (None if values[0] is None else unpack(values[0])) or ParameterState()

    def _hyperparameters(self) -> Tensor:
        groups = [entries_of(group) for group in self.source.param_groups]
        return pack(OptimizerSpec(self._kind, optimizer_attributes(self.source), groups))

    def _tensors_of(self, held: ParameterState) -> dict[str, Tensor]:
        return {_ENTRY: pack(held)} if any(vars(held).values()) else {}

    def _can_step(self, sparse: bool) -> bool:
        try:
            self._dry_run(sparse)
        except Exception:
            return False
        return True

    def _dry_run(self, sparse: bool, separately: bool = False) -> list[bytes]:
        """Steps small stand-ins for the parameters, because a stage's failure would come too late
        to be undone. Returns what they become.
        """
        listed = [(i, p) for i, group in enumerate(self.groups()) for p in group if p.requires_grad]
        # One of each kind, and a second.
        kinds = list({(i, p.dim(), p.dtype): None for i, p in listed}) * 2
        generator = torch.Generator().manual_seed(0)

        def draw(scale: float) -> list[Tensor]:
            return [
                scale * torch.randn([3] * dim, dtype=dtype, generator=generator, device="cpu")
                for _, dim, dtype in kinds
            ]

        parameters, groups = draw(1), [group for group, _, _ in kinds]
        states = [torch.empty(0, dtype=torch.uint8, device="cpu") for _ in kinds]
        spec: OptimizerSpec = unpack(self.hyperparameters())
        for entries in spec.groups:
            # A warm-up may begin at 0, where nothing would show.
            if "lr" in entries and entries["lr"] == 0:
                entries["lr"] = 0.01
        stages = [slice(i, i + 1) for i in range(len(kinds))] if separately else [slice(None)]
        for turn in range(_DRY_RUN_STEPS):
            gradients = [g.to_sparse(1) if sparse and g.dim() else g for g in draw(10**turn)]
            for own in stages:
                with torch.random.fork_rng([]):
                    step(parameters[own], gradients[own], states[own], groups[own], pack(spec))
        return [pickle.dumps(parameter.tolist()) for parameter in parameters]
