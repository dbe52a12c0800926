"""Describes torch optimisers to the runtime, and writes their state back."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._base.source import printable
from tugline._base.torch_private import has_step_hooks, mark_stepped, tree_map_only
from tugline._capture.blocks import Message
from tugline._graphs.master_weights import MASTER, drop_masters

Entries = dict[str, Any]
Item = TypeVar("Item")


@dataclass
class ParameterState:
    """What a stage keeps for one parameter."""

    state: Entries = field(default_factory=dict)
    # The entries of its group, and of the optimiser itself, that `step` has changed.
    group: Entries = field(default_factory=dict)
    attributes: Entries = field(default_factory=dict)


def entries_of(group: Entries) -> Entries:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


class OptimizerAdapter(ABC):
    """Translates between one torch optimiser and the tensors that stages hold for it."""

    # Optimisers of one family can load each other's state.
    family: str
    # The tensors that a stage holds for each parameter.
    _entries: Sequence[str]
    takes_dense = True

    def __init__(self, optimizer: Optimizer) -> None:
        self.source = optimizer
        # This holds the group entries and attributes that a checkpoint had for each parameter.
        self._loaded: dict[Tensor, ParameterState] = {}

    def groups(self) -> list[list[Tensor]]:
        return [group["params"] for group in self.source.param_groups]

    def hyperparameters(self) -> Tensor:
        """Returns the groups' current hyperparameters, as the tensor that the update ops read."""
        if has_step_hooks(self.source, but_for=drop_masters):
            raise ConfigError("the optimizer has step hooks, and the stages cannot call them")
        return self._hyperparameters()

    def update_groups(self, groups: list[Entries]) -> None:
        for group, entries in zip(self.source.param_groups, groups, strict=False):
            group.update(entries)

    def callers_state(self, parameter: Tensor) -> Entries:
        state = self.source.state.get(parameter, {})
        # Adagrad creates its state up front, on the parameter's device. The stage recreates it.
        is_meta = any(isinstance(value, Tensor) and value.is_meta for value in state.values())
        return {} if is_meta else dict(state)

    def state_of(self, name: str, parameter: Tensor) -> dict[str, Tensor]:
        """Returns the optimiser's state for a parameter, under the names that stages use."""
        held = self._loaded.get(parameter, ParameterState())
        return self.for_stages(
            name, ParameterState(self.callers_state(parameter), held.group, held.attributes)
        )

    def state_names(self, name: str) -> list[str]:
        return [core.optimizer_state_name(name, entry) for entry in self._entries]

    def for_stages(self, name: str, held: ParameterState) -> dict[str, Tensor]:
        tensors = self._tensors_of(held)
        return {core.optimizer_state_name(name, entry): value for entry, value in tensors.items()}

    def replace_state(self, held: Mapping[Tensor, ParameterState], groups: list[Entries]) -> None:
        """Loads a checkpoint's state into the caller's optimiser. The stages are not updated."""
        self.source.state.clear()
        self.update_groups(groups)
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
        # The tensors are cloned, because `torch.save` expects them not to share memory.
        self._take(
            {
                p: ParameterState(**tree_map_only(Tensor, Tensor.clone, vars(h)))
                for p, h in held.items()
            }
        )

    def move_state_to_parameters(self) -> None:
        """Moves the state from the host, where stages and checkpoints leave it, to the GPU."""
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
        """Whether the torch optimiser would step this parameter with a sparse gradient."""

    @abstractmethod
    def moments(self) -> list[float]:
        """For each group, the elements of state that it keeps for each element of a parameter."""

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """Returns the fields of an `Optimizer` message, except its parameters."""

    @abstractmethod
    def state_in(self, values: Sequence[Tensor | None]) -> ParameterState:
        """Wraps a stage's tensors for `state_names`, without copying them."""

    @abstractmethod
    def _hyperparameters(self) -> Tensor: ...

    @abstractmethod
    def _tensors_of(self, held: ParameterState) -> dict[str, Tensor]: ...


class StageOptimizer:
    """A pipeline's optimisers, which the stages see as one with the groups of all of them."""

    def __init__(
        self, members: Sequence[OptimizerAdapter], name_of: Callable[[Tensor], str]
    ) -> None:
        self.members, self.name_of = members, name_of
        self.sources = [member.source for member in members]
        # The planner must know it before any program, since it decides how state is divided.
        self.is_sent = False
        # By id, each parameter that a member has had, and that member's index.
        self._owners: dict[int, tuple[Tensor, int]] = {}
        self.groups()

    @property
    def family(self) -> str:
        """If the members differ, this names the family of each group."""
        families = [member.family for member in self.members for _ in member.groups()]
        return " + ".join(families) if len(set(families)) > 1 else self.members[0].family

    @property
    def param_groups(self) -> list[Entries]:
        return [group for source in self.sources for group in source.param_groups]

    def groups(self) -> list[list[Tensor]]:
        """Raises a ConfigError if a parameter is, or has been, in two optimisers."""
        for index, member in enumerate(self.members if len(self.members) > 1 else ()):
            for parameter in (p for group in member.groups() for p in group):
                _, first = self._owners.setdefault(id(parameter), (parameter, index))
                if first != index:
                    raise ConfigError(
                        f"{self.name_of(parameter)} was given to both optimizer[{first}] and "
                        f"optimizer[{index}]; each parameter must stay with one optimizer"
                    )
        return [group for member in self.members for group in member.groups()]

    def member_of(self, tensor: Tensor) -> OptimizerAdapter:
        """Goes by the latest call of `groups`. The first member gets what none of them trains."""
        return self.members[self._owners.get(id(tensor), (tensor, 0))[1]]

    def by_member(self, values: list[Item]) -> list[list[Item]]:
        """Divides a list that has an item for each group. The last member gets any surplus."""
        ends = [*accumulate(len(member.groups()) for member in self.members[:-1]), None]
        return [values[begin:end] for begin, end in pairwise([0, *ends])]

    def fields(self) -> dict[str, Any]:
        """Returns the fields of an `Optimizer` message, except its parameters."""
        fields: dict[str, Any] = {"members": []}
        for member in self.members:
            own = member.fields()
            entry = {key: own.pop(key) for key in ("kind", "is_indivisible") if key in own}
            groups = {"group_count": len(member.groups()), "moments": member.moments()}
            fields["members"].append(entry | groups)
            fields |= own
        return fields

    def hyperparameters(self) -> list[Tensor]:
        return [member.hyperparameters() for member in self.members]

    def takes_sparse(self, parameter: Tensor) -> bool:
        return self.member_of(parameter).takes_sparse(parameter)

    def check_gradients(self, variables: list[Message]) -> None:
        """Raises if a member cannot step with the gradients among a program's variables."""
        gradients = (each for each in variables if "parameter" in each)
        dense = {variables[g["parameter"]]["name"] for g in gradients if not g.get("sparse")}
        for member in (member for member in self.members if not member.takes_dense):
            for parameter in (p for group in member.groups() for p in group):
                if (name := printable(self.name_of(parameter))) in dense:
                    raise ConfigError(
                        f"{type(member.source).__name__} takes only sparse gradients, and that of "
                        f"{name} is dense"
                    )

    def mark_stepped(self) -> None:
        for source in self.sources:
            mark_stepped(source)

    def replace_state(self, held: Mapping[Tensor, ParameterState], groups: list[Entries]) -> None:
        """Loads a checkpoint's state into the caller's optimisers. The stages are not updated."""
        for member, own_groups in zip(self.members, self.by_member(groups), strict=True):
            own = {p: each for p, each in held.items() if self.member_of(p) is member}
            member.replace_state(own, own_groups)

    def move_state_to_parameters(self) -> None:
        for member in self.members:
            member.move_state_to_parameters()


def native_kind(optimizer: object) -> str | None:
    # AdamW is an Adam with decoupled weight decay.
    return next((k.__name__.upper() for k in (SGD, Adam) if _steps_like(optimizer, k)), None)


class NativeOptimizer(OptimizerAdapter):
    """SGD, Adam or AdamW, whose update runs in C++."""

    def __init__(self, optimizer: Optimizer, has_masters: bool = False) -> None:
        if (kind := native_kind(optimizer)) is None:
            raise ConfigError(
                f"the optimizer is a {type(optimizer).__name__}; a program runs torch.optim.SGD, "
                "Adam and AdamW"
            )
        super().__init__(optimizer)
        self._kind = kind
        self._schema = core.optimizer_schema(kind)
        self.family = "SGD" if kind == "SGD" else "Adam"
        self._entries = [*self._schema.state, *([MASTER] if has_masters else [])]
        self.hyperparameters()

    def takes_sparse(self, parameter: Tensor) -> bool:
        return self._kind == "SGD" and any(
            not group["weight_decay"] and not group.get("fused")
            for group in self.source.param_groups
            if any(member is parameter for member in group["params"])
        )

    def moments(self) -> list[float]:
        return [
            float(group["momentum"] != 0) if self._kind == "SGD" else 2.0 + bool(group["amsgrad"])
            for group in self.source.param_groups
        ]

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
    """Whether it is that kind of optimiser, or a subclass without a `step` of its own."""
    # torch wraps an inherited `step` for its profiler, and stores that in the subclass.
    return isinstance(optimizer, kind) and (
        inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step)
    )
