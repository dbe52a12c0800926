"""The entry of job.toml. Put your own model, loss and data here."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def loss_fn(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    points, classes = batch
    scores = model(points)
    # Every other scalar in this dict goes to --metrics.
    accuracy = (scores.argmax(1) == classes).float().mean()
    return {"loss": nn.functional.cross_entropy(scores, classes), "accuracy": accuracy}


def build(learning_rate: float) -> dict[str, Any]:
    points = torch.randn(4096, 16)
    classes = (points @ torch.randn(16, 4)).argmax(1)
    model = nn.Sequential(
        nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)
    )
    return {
        "model": model,
        "loss_fn": loss_fn,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=learning_rate),
        "batches": DataLoader(TensorDataset(points, classes), batch_size=64, shuffle=True),
    }
