"""Reads a torch optimiser for the stages, and writes its state back."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._base.torch_private import has_step_hooks, tree_map_only
from tugline._capture.blocks import Message

Entries = dict[str, Any]


@dataclass
class ParameterState:
    """What a stage keeps for one parameter."""

    state: Entries = field(default_factory=dict)
    # The entries of its group, and of the optimiser itself, that `step` has changed.
    group: Entries = field(default_factory=dict)
    attributes: Entries = field(default_factory=dict)


def entries_of(group: Entries) -> Entries:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


class StageOptimizer(ABC):
    # Optimisers of one family can go on from each other's state.
    family: str
    # The tensors that a stage holds for each parameter.
    _entries: Sequence[str]

    def __init__(self, optimizer: Optimizer) -> None:
        self.source = optimizer
        # What a checkpoint has of each parameter, beside its state.
        self._loaded: dict[Tensor, ParameterState] = {}

    def groups(self) -> list[list[Tensor]]:
        return [group["params"] for group in self.source.param_groups]

    def hyperparameters(self) -> Tensor:
        """What the update's ops read, as the groups are now."""
        if has_step_hooks(self.source):
            raise ConfigError("the optimizer has step hooks, and the stages cannot call them")
        return self._hyperparameters()

    def count_moments(self) -> int:
        """How many tensors of a parameter's size it is likely to keep."""
        group = self.source.param_groups[0]
        if self.family == "SGD":
            return int(group["momentum"] != 0)
        return 2 + bool(group.get("amsgrad"))

    def update_groups(self, groups: list[Entries]) -> None:
        for group, entries in zip(self.source.param_groups, groups, strict=False):
            group.update(entries)

    def callers_state(self, parameter: Tensor) -> Entries:
        state = self.source.state.get(parameter, {})
        # Adagrad makes its state at once, on the parameter's device. The stage makes it again.
        is_meta = any(isinstance(value, Tensor) and value.is_meta for value in state.values())
        return {} if is_meta else dict(state)

    def state_of(self, name: str, parameter: Tensor) -> dict[str, Tensor]:
        """What the optimiser already holds for a parameter, under the names that stages use."""
        held = self._loaded.get(parameter, ParameterState())
        return self.for_stages(
            name, ParameterState(self.callers_state(parameter), held.group, held.attributes)
        )

    def state_names(self, name: str) -> list[str]:
        return [core.optimizer_state_name(name, entry) for entry in self._entries]

    def for_stages(self, name: str, held: ParameterState) -> dict[str, Tensor]:
        tensors = self._tensors_of(held)
        return {core.optimizer_state_name(name, entry): value for entry, value in tensors.items()}

    def replace_state(
        self, held: Mapping[Tensor, ParameterState], groups: list[Entries] | None
    ) -> None:
        """With that of a checkpoint. The stages' is not touched."""
        self.source.state.clear()
        self.update_groups(groups or [])
        self._take(held)
        self._loaded = {
            p: ParameterState({}, each.group, each.attributes) for p, each in held.items()
        }

    def write_back(
        self, fetch: Callable[[list[str]], list[Tensor | None]], parameters: Mapping[str, Tensor]
    ) -> None:
        values = iter(fetch([n for name in parameters for n in self.state_names(name)]))
        held = {
            p: self.state_in([next(values) for _ in self._entries]) for p in parameters.values()
        }
        # With no memory in common, as `torch.save` expects.
        self._take(
            {
                p: ParameterState(**tree_map_only(Tensor, Tensor.clone, vars(h)))
                for p, h in held.items()
            }
        )

    def move_state_to_parameters(self) -> None:
        """From the host, where stages and checkpoints leave it."""
        for group in self.source.param_groups:
            counts_on_gpu = group.get("fused") or group.get("capturable")
            for parameter in (p for p in group["params"] if p.is_cuda):
                state = self.source.state.get(parameter, {})
                for name, value in state.items():
                    is_count = isinstance(value, Tensor) and value.dim() == 0
                    if counts_on_gpu or not (name == "step" or (is_count and parameter.dim())):
                        move = partial(Tensor.to, device=parameter.device)
                        state[name] = tree_map_only(Tensor, move, value)

    def _take(self, held: Mapping[Tensor, ParameterState]) -> None:
        groups = {id(p): group for group in self.source.param_groups for p in group["params"]}
        for parameter, each in held.items():
            if each.state:
                self.source.state[parameter] = each.state
            groups.get(id(parameter), {}).update(each.group)
            vars(self.source).update(each.attributes)

    @abstractmethod
    def takes_sparse(self, parameter: Tensor) -> bool:
        """Whether torch's own would step it with a sparse gradient."""

    def check_gradients(self, variables: list[Message]) -> None:  # noqa: B027
        """Raises if it cannot step with the gradients among a program's variables."""

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """Of an `Optimizer` message, less its parameters."""

    @abstractmethod
    def state_in(self, values: Sequence[Tensor | None]) -> ParameterState:
        """From a stage's tensors for `state_names`, whose memory it shares."""

    @abstractmethod
    def _hyperparameters(self) -> Tensor: ...

    @abstractmethod
    def _tensors_of(self, held: ParameterState) -> dict[str, Tensor]: ...


def native_kind(optimizer: object) -> str | None:
    # AdamW is an Adam with decoupled weight decay.
    return next((k.__name__.upper() for k in (SGD, Adam) if _steps_like(optimizer, k)), None)


class NativeOptimizer(StageOptimizer):
    """A C++ one stands in for it."""

    def __init__(self, optimizer: Optimizer) -> None:
        if (kind := native_kind(optimizer)) is None:
            raise ConfigError(
                f"the optimizer is a {type(optimizer).__name__}; a program runs torch.optim.SGD, "
                "Adam and AdamW"
            )
        super().__init__(optimizer)
        self._kind = kind
        self._schema = core.optimizer_schema(kind)
        self.family, self._entries = "SGD" if kind == "SGD" else "Adam", self._schema.state
        self.hyperparameters()

    def takes_sparse(self, parameter: Tensor) -> bool:
        return self._kind == "SGD" and any(
            not group["weight_decay"] and not group.get("fused")
            for group in self.source.param_groups
            if any(member is parameter for member in group["params"])
        )

    def fields(self) -> dict[str, Any]:
        return {"kind": self._kind}

    def state_in(self, values: Sequence[Tensor | None]) -> ParameterState:
        entries = zip(self._entries, values, strict=True)
        return ParameterState(
            {name: value for name, value in entries if value is not None and value.numel()}
        )

    def _hyperparameters(self) -> Tensor:
        rows = [self._row(i, group) for i, group in enumerate(self.source.param_groups)]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    def _tensors_of(self, held: ParameterState) -> dict[str, Tensor]:
        entries = [entry for entry in self._entries if held.state.get(entry) is not None]
        return {entry: torch.as_tensor(held.state[entry]) for entry in entries}

    def _row(self, index: int, group: dict[str, Any]) -> list[float]:
        if group.get("differentiable"):
            raise ConfigError(f"parameter group {index} is differentiable; unset that")
        values = {**group, "fused": bool(group.get("fused"))}
        if "betas" in group:
            values["beta1"], values["beta2"] = group["betas"]
        row = []
        for name in self._schema.hyperparameters:
            try:
                row.append(float(values[name]))
            except (KeyError, TypeError, ValueError, RuntimeError):
                raise ConfigError(
                    f"{name} of parameter group {index} must be a number, not {values.get(name)!r}"
                ) from None
        return row


def _steps_like(optimizer: object, kind: type[Optimizer]) -> bool:
    """A subclass will do, unless it has a `step` of its own."""
    # torch wraps an inherited `step` for its profiler, and stores that in the subclass.
    return isinstance(optimizer, kind) and (
        inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)
    )
