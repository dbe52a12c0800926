"""An optimiser that has no C++ form, and whose own `step` therefore runs on each stage."""

import inspect
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tugline._base.errors import ConfigError
from tugline._base.torch_private import optimizer_attributes, tree_leaves
from tugline._capture.callback import OP_TYPE
from tugline._capture.custom_ops import extensions_for
from tugline._capture.pickling import FunctionPickler
from tugline._graphs.optimizer import OptimizerAdapter, ParameterState, entries_of
from tugline._train.optimizer_step import OptimizerSpec, step
from tugline._train.packed import pack, unpack

_ENTRY = "state"
_DRY_RUN_STEPS = 3


class PythonOptimizer(OptimizerAdapter):
    def __init__(self, optimizer: Optimizer, is_divided: bool, has_masters: bool) -> None:
        """`is_divided` says that its parameters may lie on several stages."""
        super().__init__(optimizer)
        self._has_masters = has_masters
        kind, pickler = type(optimizer), FunctionPickler()
        self.family, self._entries = kind.__name__, [_ENTRY]
        self._moments: dict[int, float] = {}
        try:
            # LBFGS, for one, needs a closure.
            inspect.signature(kind.step).bind(optimizer)
            self._kind = pickler.dump_function(lambda: kind)
            self._takes_sparse = self._can_step(sparse=True)
            self.takes_dense = not self._takes_sparse or self._can_step(sparse=False)
            together = self._dry_run(sparse=not self.takes_dense)
            apart = self._dry_run(not self.takes_dense, separately=True)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"the stages cannot run {kind.__name__}.step(): {type(error).__name__}: {error}"
            ) from error
        self._is_indivisible = together != apart
        if self._is_indivisible and is_divided:
            raise ConfigError(
                f"{kind.__name__} makes one parameter's update depend on the others, and a stage "
                "sees only its own; use stages=1, or clip_grad_norm if clipping is all that it adds"
            )

    def takes_sparse(self, parameter: Tensor) -> bool:
        return self._takes_sparse

    def moments(self) -> list[float]:
        # A group that was added since the dry run is taken to be like the others.
        most = max(self._moments.values(), default=0.0)
        return [self._moments.get(group, most) for group in range(len(self.groups()))]

    def fields(self) -> dict[str, Any]:
        extensions = extensions_for({OP_TYPE})
        return {"kind": "PYTHON", "is_indivisible": self._is_indivisible, "extensions": extensions}

    def state_in(self, values: Sequence[Tensor | None]) -> ParameterState:
        return (None if values[0] is None else unpack(values[0])) or ParameterState()

    def _hyperparameters(self) -> Tensor:
        groups = [entries_of(group) for group in self.source.param_groups]
        attributes = optimizer_attributes(self.source)
        return pack(OptimizerSpec(self._kind, attributes, groups, self._has_masters))

    def _tensors_of(self, held: ParameterState) -> dict[str, Tensor]:
        return {_ENTRY: pack(held)} if any(vars(held).values()) else {}

    def _can_step(self, sparse: bool) -> bool:
        try:
            self._dry_run(sparse)
        except Exception:
            return False
        return True

    def _dry_run(self, sparse: bool, separately: bool = False) -> list[bytes]:
        """Steps small dummy parameters and returns their values, because a failure on a stage would
        come too late to roll back.
        """
        listed = [(i, p) for i, group in enumerate(self.groups()) for p in group if p.requires_grad]
        # Two parameters of each kind show whether one's update depends on another.
        kinds = list({(i, p.dim(), p.dtype): None for i, p in listed}) * 2
        generator = torch.Generator().manual_seed(0)

        def draw(scale: float) -> list[Tensor]:
            return [
                scale * torch.randn([3] * dim, dtype=dtype, generator=generator, device="cpu")
                for _, dim, dtype in kinds
            ]

        parameters, groups = draw(1), [group for group, _, _ in kinds]
        states = [torch.empty(0, dtype=torch.uint8, device="cpu") for _ in kinds]
        presences: list[Tensor | None] = [None] * len(kinds)
        spec: OptimizerSpec = unpack(self.hyperparameters())
        for entries in spec.groups:
            # A warm-up may begin at 0, where a step would show nothing.
            if "lr" in entries and entries["lr"] == 0:
                entries["lr"] = 0.01
        stages = [slice(i, i + 1) for i in range(len(kinds))] if separately else [slice(None)]
        for turn in range(_DRY_RUN_STEPS):
            gradients = [g.to_sparse(1) if sparse and g.dim() else g for g in draw(10**turn)]
            for own in stages:
                tensors = parameters[own], gradients[own], presences[own], states[own]
                with torch.random.fork_rng([]):
                    step(*tensors, groups[own], pack(spec))
        # The tensors of the most dimensions hold nearly all of a model's elements.
        for i in sorted(range(len(kinds)), key=lambda i: parameters[i].dim()):
            self._moments[groups[i]] = _count_moments(states[i], parameters[i])
        return [pickle.dumps(parameter.tolist()) for parameter in parameters]


def _count_moments(packed: Tensor, parameter: Tensor) -> float:
    """Smaller tensors, such as Adafactor's sums of rows, are negligible beside a real parameter."""
    leaves = tree_leaves((unpack(packed) or ParameterState()).state)
    large = (x for x in leaves if isinstance(x, Tensor) and x.numel() >= parameter.numel())
    return sum(tensor.nbytes for tensor in large) / parameter.nbytes
