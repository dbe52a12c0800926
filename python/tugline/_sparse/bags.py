"""Keys in bags: pooling their rows, and turning the bags' gradients into pushes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tugline._base.errors import ConfigError
from tugline._sparse.table import SparseTable


def count_bags(keys: Tensor, offsets: Tensor | None, clicks: Tensor | None) -> int:
    """Returns the number of bags, after the checks that need no tensor values."""
    for name, tensor in (("keys", keys), ("offsets", offsets)):
        if tensor is not None and tensor.dtype not in (torch.int64, torch.uint64, torch.int32):
            raise ConfigError(f"{name} must be int64, uint64 or int32, not {tensor.dtype}")
    if (keys.dim(), None if offsets is None else offsets.dim()) not in ((2, None), (1, 1)):
        given = "no offsets" if offsets is None else f"offsets of shape {tuple(offsets.shape)}"
        raise ConfigError(
            "give keys [n] with offsets [bags], or keys [bags, n] alone, not keys of shape "
            f"{tuple(keys.shape)} with {given}"
        )
    bags = keys.shape[0] if offsets is None else offsets.shape[0]
    if clicks is not None and (clicks.dim() != 1 or (bags % len(clicks) if len(clicks) else bags)):
        raise ConfigError(
            f"clicks must have a number for each example, and the {bags} bags must divide evenly "
            f"among those; it has the shape {tuple(clicks.shape)}"
        )
    return bags


@dataclass
class Bags:
    """One call of a SparseEmbedding. It owns its tensors."""

    table: SparseTable
    pooling: str
    keys: Tensor
    lengths: Tensor
    # The label of each example. An example's bags are consecutive.
    clicks: Tensor

    @classmethod
    def of(
        cls,
        table: SparseTable,
        pooling: str,
        keys: Tensor,
        offsets: Tensor | None,
        clicks: Tensor | None,
    ) -> "Bags":
        """The tensors have passed `count_bags`."""
        if offsets is None:
            lengths = torch.full(keys.shape[:1], keys.shape[1], device="cpu")
        else:
            starts = offsets.to("cpu", torch.int64)
            lengths = starts.diff(append=starts.new_tensor([len(keys)]))
            if (len(keys) and not len(starts)) or starts[:1].any() or (lengths < 0).any():
                raise ConfigError(
                    f"offsets must start at 0, never fall, and stay within the {len(keys)} keys"
                )
        bits = keys.view(torch.int64) if keys.dtype == torch.uint64 else keys
        own_keys = bits.reshape(-1).to("cpu", torch.int64, copy=True).contiguous()
        clicks = torch.zeros_like(lengths) if clicks is None else clicks.detach()
        return cls(table, pooling, own_keys, lengths, clicks.to("cpu", torch.float32, copy=True))

    def pooled(self, unknown: str) -> Tensor:
        """`unknown` names a `ShardRequest.Pull.Unknown`."""
        rows = self.table._pull(self.keys, unknown)
        places, starts = torch.arange(len(rows), device="cpu"), self.lengths.cumsum(0)
        return functional.embedding_bag(places, rows, starts - self.lengths, mode=self.pooling)

    def pushes(self, gradient: Tensor, micro_batches: float = 1) -> Tensor:
        """Returns a row for each key. The whole batch is `micro_batches` times this one."""
        each = gradient.detach().to("cpu", torch.float32)
        if self.pooling == "mean":
            each = each / self.lengths.clamp(min=1)[:, None]
        if self.table.optimizer == "show_click" and len(each):
            each = each * (-len(self.clicks) * micro_batches)
            each[:, 0] = 1
            each[:, 1] = self.clicks.repeat_interleave(len(each) // len(self.clicks))
        return each.repeat_interleave(self.lengths, dim=0)


def push_together(parts: Iterable[tuple[Bags, Tensor]]) -> None:
    """One push for each table, so that a key is updated once however many calls have used it."""
    by_table: dict[SparseTable, list[tuple[Tensor, Tensor]]] = {}
    for bags, pushes in parts:
        by_table.setdefault(bags.table, []).append((bags.keys, pushes))
    for table, pairs in by_table.items():
        table.push(*(torch.cat(column) for column in zip(*pairs, strict=True)))
