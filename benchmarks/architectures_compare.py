"""Decides whether a training run gave plain PyTorch's result, tensor by tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# A tensor may be off by this share of its own norm, and a loss by a tenth of that.
TOLERANCE = 1e-3
# Beyond that, it may be this many times as far from plain PyTorch as other plain runs are.
SPREAD_FACTOR = 3
# A running mean below this is zero but for rounding, as after an earlier normalisation.
_ZERO_MEAN = 1e-9


@dataclass(frozen=True)
class Run:
    """What training did: each loss, each parameter's update and momentum, and each buffer."""

    values: dict[str, Tensor]
    # This is how far each value of another run may be from this one's.
    allowed: dict[str, float]

    @classmethod
    def of(
        cls,
        start: nn.Module,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        losses: list[float],
    ) -> "Run":
        run = cls({}, {})
        for step, loss in enumerate(losses, 1):
            run._add(f"loss {step}", torch.tensor(loss), TOLERANCE / 10)
        for (name, after), before in zip(model.named_parameters(), start.parameters(), strict=True):
            # An update shows only as far as the weight can hold it. The momentum is a sum of
            # gradients alone, so it keeps the digits of those that are too small for that.
            rounding = torch.finfo(after.dtype).eps * _norm(after) if after.requires_grad else 0
            run._add(f"the update of {name}", after.detach() - before.detach(), TOLERANCE, rounding)
            momentum = optimizer.state.get(after, {}).get("momentum_buffer")
            if momentum is None:
                momentum = torch.zeros_like(after)
            run._add(f"the momentum of {name}", momentum, TOLERANCE)
        for name, buffer in model.named_buffers():
            tolerance = TOLERANCE if buffer.is_floating_point() else 0
            run._add(f"the buffer {name}", buffer, tolerance, _ZERO_MEAN)
        return run

    def _add(self, name: str, value: Tensor, tolerance: float, rounding: float = 0) -> None:
        self.values[name] = value.detach().to_dense()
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
        """Drops the differences that are within the spread of `others`, which are plain runs too."""
        for other in others:
            differences = {
                name: far
                for name, far in differences.items()
                if far == torch.inf or far > SPREAD_FACTOR * self.distance(other, name)
            }
            if not differences:
                break
        return differences

    def describe(self, differences: dict[str, float]) -> str:
        def share(name: str) -> float:
            size = _norm(self.values.get(name, torch.zeros(())))
            return differences[name] / size if size else torch.inf

        first, worst = next(iter(differences)), max(differences, key=share)
        named = ", ".join(f"{name} by {share(name):.2g}" for name in dict.fromkeys([first, worst]))
        return f"{len(differences)} of {len(self.values)} values differ: {named} of its norm"


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double()))
