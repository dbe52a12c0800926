"""Stands for the weights of a model that is only planned, and has no file yet."""

from typing import Any

import torch
from torch import Tensor, nn

from tugline._storage.weights.module_copies import named_tensors
from tugline._storage.weights.weights import Weights


class ShapesOnly(Weights):
    """Code that reads a tensor on the meta device finds zeros, which take no memory."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(nn.Module(), None)
        for tensor in named_tensors(model).values():
            if tensor.is_meta:
                self.refill(tensor, torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))

    def is_in_a_file(self, tensor: Tensor) -> bool:
        return tensor.is_meta

    def describe(self, name: str, tensor: Tensor) -> dict[str, Any]:
        return {"name": name}
