"""Decides whether a training run gave plain PyTorch's result, tensor by tensor."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

# A tensor may be off by this share of its own norm, and a loss by a tenth of that.
TOLERANCE = 1e-3
# Beyond that, it may be this many times as far from plain PyTorch as other plain runs are.
SPREAD_FACTOR = 3
# A running mean below this is zero but for rounding, as after an earlier normalisation.
_ZERO_MEAN = 1e-9


class Run:
    """What training did: its losses, first gradients, updates, momenta and buffers."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        step: Callable[[Any], float],
        batches: Iterable[Any],
    ) -> None:
        """Takes a `step` on each batch. The optimiser is SGD with momentum."""
        self.values: dict[str, Tensor] = {}
        # This is how far each value of another run may be from this one's.
        self.allowed: dict[str, float] = {}
        self.losses: list[float] = []
        start = [weight.detach().clone() for weight in model.parameters()]
        for number, batch in enumerate(batches, 1):
            self.losses.append(step(batch))
            self._add(f"loss {number}", torch.tensor(self.losses[-1]), TOLERANCE / 10)
            # The first gradient is the sharpest test, since no earlier step's rounding has grown.
            if number == 1:
                self._add_momenta("the first gradient", model, optimizer)
        # An update shows only as far as the weight can hold it. The momentum is a sum of
        # gradients alone, so it keeps the digits of those that are too small for that.
        self._add_momenta("the momentum", model, optimizer)
        for (name, after), before in zip(model.named_parameters(), start, strict=True):
            rounding = torch.finfo(after.dtype).eps * _norm(after) if after.requires_grad else 0
            self._add(f"the update of {name}", after.detach() - before, TOLERANCE, rounding)
        for name, buffer in model.named_buffers():
            tolerance = TOLERANCE if buffer.is_floating_point() else 0
            self._add(f"the buffer {name}", buffer, tolerance, _ZERO_MEAN)

    def _add_momenta(self, label: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        for name, weight in model.named_parameters():
            momentum = optimizer.state.get(weight, {}).get("momentum_buffer")
            value = torch.zeros_like(weight) if momentum is None else momentum
            self._add(f"{label} of {name}", value, TOLERANCE)

    def _add(self, name: str, value: Tensor, tolerance: float, rounding: float = 0) -> None:
        self.values[name] = value.detach().to_dense().clone()
        self.allowed[name] = tolerance * _norm(value.nan_to_num(0, 0, 0)) + rounding

    def distance(self, other: "Run", name: str) -> float:
        ours, theirs = self.values.get(name), other.values.get(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return torch.inf
        # A buffer may hold infinities, which are equal but have no difference.
        difference = torch.where(ours == theirs, 0, ours.double() - theirs.double())
        return _norm(difference.nan_to_num(torch.inf, torch.inf, torch.inf))

    def differences(self, other: "Run") -> dict[str, float]:
        """Returns the distance of each value of `other` that is further away than allowed."""
        distances = {name: self.distance(other, name) for name in self.values | other.values}
        return {name: far for name, far in distances.items() if far > self.allowed.get(name, 0)}

    def unexplained(
        self, differences: dict[str, float], others: Iterable["Run"]
    ) -> dict[str, float]:
        """Drops the differences that are within the spread of `others`, which are plain runs."""
        for other in others:
            differences = {
                name: far
                for name, far in differences.items()
                if far == torch.inf or far > SPREAD_FACTOR * self.distance(other, name)
            }
            if not differences:
                break
        return differences

    def gradient_error(self, other: "Run") -> float:
        """Returns the relative error of all first gradients together."""
        names = [name for name in self.values if name.startswith("the first gradient")]
        error = math.hypot(*(self.distance(other, name) for name in names))
        return error / math.hypot(*(_norm(self.values[name]) for name in names))

    def describe(self, differences: dict[str, float]) -> str:
        def share(name: str) -> float:
            size = _norm(self.values.get(name, torch.zeros(())))
            return differences[name] / size if size else torch.inf

        first, worst = next(iter(differences)), max(differences, key=share)
        named = ", ".join(f"{name} by {share(name):.2g}" for name in dict.fromkeys([first, worst]))
        return f"{len(differences)} of {len(self.values)} values differ: {named} of its norm"


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double()))
