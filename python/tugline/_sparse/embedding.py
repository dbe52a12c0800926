"""`tugline.SparseEmbedding`."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.source import warn
from tugline._base.torch_private import call_after_backward, current_backward_id
from tugline._capture.lookups import record_lookup
from tugline._capture.recorder import Recorder
from tugline._sparse.bags import Bags, count_bags, push_together
from tugline._sparse.table import SparseTable

_serial_numbers = itertools.count()
_pending_by_pass: "weakref.WeakValueDictionary[int, _PendingPushes]" = weakref.WeakValueDictionary()
_are_rows_loaded = ContextVar("rows are loaded", default=False)


class SparseEmbedding(nn.Module):
    """An `nn.EmbeddingBag` whose rows are in a `SparseTable`, and are trained by its optimiser.

    It has no parameters. When a backward pass ends, or a `Pipeline`'s step commits, each key that
    was used gets one update. In eval mode or without grad it adds and changes no row.
    """

    __module__ = "tugline"

    def __init__(self, table: SparseTable, pooling: Literal["sum", "mean"] = "sum") -> None:
        super().__init__()
        if not isinstance(table, SparseTable):
            raise ConfigError(f"table must be a tugline.SparseTable, not a {type(table).__name__}")
        self.pooling = checks.one_of("pooling", pooling, ("sum", "mean"))
        self._table = table
        # A pipeline watches plain attributes, so this one reveals that the layer was replaced.
        self._serial_number = next(_serial_numbers)
        self.register_load_state_dict_pre_hook(_warn_of_missing_rows)  # type: ignore[no-untyped-call]

    @property
    def table(self) -> SparseTable:
        return self._table

    def forward(self, keys: Any, offsets: Any = None, *, clicks: Any = None) -> Tensor:
        """Returns float32 [bags, table.width]. An empty bag gives zeros.

        Args:
            keys: uint64 or the same bits as int64: [n] with `offsets`, or [bags, n] without.
            offsets: [bags], where each bag starts.
            clicks: For a "show_click" table, the label of each example: [batch]. An example's
                bags follow one another. By default each bag is an example without a click.
        """
        keys = _as_tensor("keys", keys)
        offsets = None if offsets is None else _as_tensor("offsets", offsets)
        clicks = None if clicks is None else _as_tensor("clicks", clicks)
        if clicks is not None and self.table.optimizer != "show_click":
            raise ConfigError(f"clicks are for a 'show_click' table, and this is {self.table!r}")
        count_bags(keys, offsets, clicks)
        trains = self.training and torch.is_grad_enabled()
        if Recorder.current() is not None:
            return record_lookup(self.table, self.pooling, trains, keys, offsets, clicks)
        bags = Bags.of(self.table, self.pooling, keys, offsets, clicks)
        if not trains:
            return bags.pooled("ZEROS").to(keys.device)
        # Autograd visits only what leads to a leaf that requires grad.
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        pooled: Tensor = _Lookup.apply(anchor, bags)
        return pooled.to(keys.device)

    def extra_repr(self) -> str:
        return f"{self.table!r}, pooling={self.pooling!r}"


def _warn_of_missing_rows(module: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    if not _are_rows_loaded.get():
        warn(
            f"a state_dict has no rows, so the table of the SparseEmbedding {prefix[:-1]!r} "
            "stays as it is; Pipeline.save and SparseTable.save keep rows"
        )


def tables_in(model: nn.Module) -> dict[str, SparseTable]:
    """Returns the model's tables, each under the path of the first module that has it."""
    paths: dict[SparseTable, str] = {}
    for path, module in model.named_modules():
        if isinstance(module, SparseEmbedding):
            paths.setdefault(module.table, path)
    return {path: table for table, path in paths.items()}


@contextmanager
def rows_are_loaded() -> Iterator[None]:
    """Silences the warning about rows, for a caller that loads them beside a state_dict."""
    token = _are_rows_loaded.set(True)
    try:
        yield
    finally:
        _are_rows_loaded.reset(token)


class _PendingPushes:
    """The pushes of one backward pass, which owns them: if the pass fails, nothing is pushed."""

    def __init__(self) -> None:
        self.parts: list[tuple[Bags, Tensor]] = []

    @classmethod
    def current(cls) -> "_PendingPushes":
        backward_pass = current_backward_id()
        if (pending := _pending_by_pass.get(backward_pass)) is None:
            pending = _pending_by_pass[backward_pass] = cls()
            # Autograd meets the calls last to first.
            call_after_backward(lambda: push_together(reversed(pending.parts)))
        return pending


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, bags: Bags) -> Tensor:
        ctx.bags = bags
        return bags.pooled("NEW_ROW")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        _PendingPushes.current().parts.append((ctx.bags, ctx.bags.pushes(gradient)))
        return None, None


def _as_tensor(keyword: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "A", "W"]))
    raise ConfigError(f"{keyword} must be a tensor or a NumPy array of numbers, not {value!r:.60}")
