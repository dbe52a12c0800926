import torch
from torch import nn

import tugline

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def loss_fn(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    x, y = batch
    return nn.functional.mse_loss(model(x), y)


with tugline.Pipeline(model, loss_fn, optimizer, stages=2) as pipe:
    for x in torch.randn(200, 64, 16):
        loss = pipe.step((x, x.sum(1, keepdim=True)))
print(f"loss {loss:.1f}")  # model has the trained weights, also inside the block
