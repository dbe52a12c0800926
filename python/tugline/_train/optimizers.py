"""Checks the `optimizer` argument of a pipeline, and chooses how each optimiser runs."""

from torch import Tensor, nn
from torch.optim import Optimizer

from tugline._base.errors import ConfigError
from tugline._graphs.master_weights import allow_masters_in
from tugline._graphs.optimizer import NativeOptimizer, StageOptimizer, native_kind
from tugline._train.python_optimizer import PythonOptimizer

Optimizers = Optimizer | list[Optimizer] | tuple[Optimizer, ...]


def for_stages(
    optimizer: Optimizers, model: nn.Module, is_divided: bool, has_masters: bool = False
) -> StageOptimizer:
    """`is_divided` says that the parameters may lie on several stages."""

    def name_of(parameter: Tensor) -> str:
        names = (name for name, each in model.named_parameters() if each is parameter)
        return next(names, f"a parameter of shape {list(parameter.shape)}")

    members = [
        PythonOptimizer(each, is_divided, has_masters)
        if native_kind(each) is None
        else NativeOptimizer(each, has_masters)
        for each in _listed(optimizer)
    ]
    for member in members if has_masters else ():
        allow_masters_in(member.source)
    return StageOptimizer(members, name_of)


def _listed(optimizer: object) -> list[Optimizer]:
    if isinstance(optimizer, Optimizer):
        return [optimizer]
    if not isinstance(optimizer, list | tuple):
        raise ConfigError(
            "optimizer must be a torch.optim.Optimizer or a list of them, not a "
            f"{type(optimizer).__name__}"
        )
    if not optimizer:
        raise ConfigError("optimizer is an empty list; give at least one torch.optim.Optimizer")
    for index, each in enumerate(optimizer):
        if not isinstance(each, Optimizer):
            raise ConfigError(
                f"optimizer[{index}] must be a torch.optim.Optimizer, not a {type(each).__name__}"
            )
    return list(optimizer)
