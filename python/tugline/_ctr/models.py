"""The built-in click-through models. Each maps pooled rows and dense inputs to logits."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tugline._jobs.files.ctr_tables import ModelTable

_DLRM_BOTTOM_WIDTH = 64


@dataclass(frozen=True)
class Sizes:
    slots: int
    dense_width: int
    # The table's `dim`.
    dim: int
    # The width of a row as the table returns it, and as the model receives it.
    row_width: int
    width: int
    # The first-order weight's column in the model's row, which ends with the vector.
    first_order_column: int


def sizes_of(model: ModelTable, optimizer: str, slots: int, dense_width: int) -> Sizes:
    kind = None if model.entry else model.type
    if optimizer == "show_click":
        dim, counters = 1 if kind == "lr" else model.dim, 2 if model.cvm else 0
        return Sizes(slots, dense_width, dim, 3 + dim, counters + 1 + dim, counters)
    dim = 1 if kind == "lr" else model.dim + (kind in ("wide_deep", "deepfm"))
    return Sizes(slots, dense_width, dim, dim, dim, 0)


def cvm(pooled: Tensor, keeps_counters: bool) -> Tensor:
    """Turns [show, click, ...] into [log shows, log click rate, ...], or drops the two."""
    if not keeps_counters:
        return pooled[..., 2:].contiguous()
    shows, clicks = pooled.detach()[..., :2].log1p().split(1, dim=-1)
    return torch.cat([shows, clicks - shows, pooled[..., 2:]], dim=-1)


def built_in(model: ModelTable, sizes: Sizes) -> nn.Module:
    if model.type == "lr":
        return Wide(sizes)
    if model.type == "dnn":
        return Deep(sizes.slots * sizes.width, sizes.dense_width, model.hidden)
    if model.type == "dlrm":
        return Dlrm(sizes, model.hidden)
    return WideDeep(sizes, model.hidden, model.dim if model.type == "deepfm" else None)


class Wide(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.column = sizes.first_order_column
        self.bias = nn.Parameter(torch.zeros(1))
        self.weight = nn.Parameter(torch.zeros(sizes.dense_width)) if sizes.dense_width else None

    def forward(self, pooled: Tensor, dense: Tensor) -> Tensor:
        logits = pooled[..., self.column].sum(1) + self.bias
        return logits if self.weight is None else logits + dense @ self.weight


class Deep(nn.Module):
    """An MLP whose first layer has a weight for each input, so that they need not be joined."""

    def __init__(self, sparse_width: int, dense_width: int, hidden: list[int]) -> None:
        super().__init__()
        widths = [*hidden, 1]
        first = nn.Linear(sparse_width + dense_width, widths[0])
        sparse, dense = first.weight.detach().split([sparse_width, dense_width], dim=1)
        self.sparse_weight = nn.Parameter(sparse.contiguous()) if sparse_width else None
        self.dense_weight = nn.Parameter(dense.contiguous()) if dense_width else None
        self.bias = first.bias
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))

    def forward(self, pooled: Tensor, dense: Tensor) -> Tensor:
        if self.sparse_weight is None:
            assert self.dense_weight is not None
            x = torch.addmm(self.bias, dense, self.dense_weight.t())
        else:
            x = torch.addmm(self.bias, pooled.flatten(1), self.sparse_weight.t())
            if self.dense_weight is not None:
                x = x.addmm_(dense, self.dense_weight.t())
        for layer in self.layers:
            x = layer(x.relu_())
        return x.squeeze(1)


class WideDeep(nn.Module):
    """With `factors`, the length of the vectors, it is DeepFM."""

    def __init__(self, sizes: Sizes, hidden: list[int], factors: int | None) -> None:
        super().__init__()
        self.factors = factors
        self.wide = Wide(sizes)
        # It reads the first-order weights too, which costs less than cutting them out.
        self.deep = Deep(sizes.slots * sizes.width, sizes.dense_width, hidden)

    def forward(self, pooled: Tensor, dense: Tensor) -> Tensor:
        logits: Tensor = self.wide(pooled, dense) + self.deep(pooled, dense)
        if self.factors is None:
            return logits
        pairs = pooled.sum(1).square() - (pooled * pooled).sum(1)
        return logits.add(pairs[:, -self.factors :].sum(1), alpha=0.5)


class Dlrm(nn.Module):
    pairs: Tensor

    def __init__(self, sizes: Sizes, hidden: list[int]) -> None:
        super().__init__()
        self.bottom = None
        if sizes.dense_width:
            self.bottom = nn.Sequential(
                nn.Linear(sizes.dense_width, _DLRM_BOTTOM_WIDTH),
                nn.ReLU(inplace=True),
                nn.Linear(_DLRM_BOTTOM_WIDTH, sizes.width),
            )
        vectors = sizes.slots + bool(sizes.dense_width)
        rows, columns = torch.tril_indices(vectors, vectors, -1)
        self.register_buffer("pairs", rows * vectors + columns)
        self.top = Deep(len(rows), sizes.width, hidden)

    def forward(self, pooled: Tensor, dense: Tensor) -> Tensor:
        if self.bottom is None:
            # Without this, a single slot has no pairs, and the top MLP would have no input.
            vectors, direct = pooled, pooled.sum(1)
        else:
            direct = self.bottom(dense)
            vectors = torch.cat([pooled, direct.unsqueeze(1)], dim=1)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        logits: Tensor = self.top(products.index_select(1, self.pairs), direct)
        return logits
