"""`tugline.Scope`."""

from collections.abc import Iterator, Mapping

from torch import Tensor
from torch.optim import Optimizer

from tugline._base.errors import ConfigError, suggestion
from tugline._base.native import core
from tugline._graphs.optimizer import NativeOptimizer


class Scope(Mapping[str, Tensor]):
    """Tensors by name: the state that programs read and change.

    Reading gives the tensor itself, which later runs change in place. Assigning copies.
    """

    __module__ = "tugline"

    def __init__(self) -> None:
        self._core = core.Scope(None)

    def new_scope(self) -> "Scope":
        """An empty child. What it lacks, it looks up here."""
        child = Scope()
        child._core = core.Scope(self._core)
        return child

    def set_hyperparameters(self, optimizer: Optimizer) -> None:
        """Has optimiser ops use the learning rates and so on that `optimizer` has now."""
        self[core.HYPERPARAMETERS] = NativeOptimizer(optimizer).hyperparameters()

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._core.find(name) if isinstance(name, str) else None
        if tensor is None:
            raise KeyError(f"the scope has no {name!r}{suggestion(str(name), self)}")
        return tensor

    def __setitem__(self, name: str, value: Tensor) -> None:
        self._core.set(name, named_tensors("a scope", {name: value})[name])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._core.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._core.names())

    def __len__(self) -> int:
        return len(self._core.names())

    # A mapping would compare its tensors, which have no single truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<tugline.Scope of {len(self)} tensors>"


def native_scope(keyword: str, scope: object) -> core.Scope:
    if not isinstance(scope, Scope):
        raise ConfigError(
            f"{keyword} must be a tugline.Scope, as from program.new_scope(), not {scope!r:.40}"
        )
    return scope._core


def named_tensors(what: str, tensors: object) -> dict[str, Tensor]:
    if not isinstance(tensors, Mapping):
        raise ConfigError(f"{what} must be a dict of tensors, not a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise ConfigError(
                f"{what} takes tensors by name, not a {type(tensor).__name__} under {name!r}"
            )
    return dict(tensors)
