"""Keeps the best epoch's dense state and table on disk, for early stopping."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tugline._base.errors import Error
from tugline._base.native import core
from tugline._ctr.capture import Captured
from tugline._ctr.state import Tensors, fetch_state, under, with_captured_strides
from tugline._sparse.table import SparseTable

_COLUMNS = ("keys", "rows", "unseen_days")


def copy_state(trainer: core.Trainer, model: Captured, table: SparseTable) -> Tensors:
    """Returns a copy of the state. The rows are mapped from an unlinked temporary file."""
    state = {f"dense/{name}": tensor for name, tensor in fetch_state(trainer, model).items()}
    places = {}
    try:
        with tempfile.TemporaryFile() as file:
            for number, piece in enumerate(table._pieces()):
                for name, column in zip(_COLUMNS, piece, strict=True):
                    array = column.numpy()
                    places[f"{number}/{name}"] = array.shape, array.dtype, file.tell()
                    file.write(array.data)
                    file.write(bytes(-file.tell() % 8))
            file.flush()
            pages = np.memmap(file, mode="c") if places else None
    except OSError as error:
        raise Error(
            f"cannot keep the best epoch's table in {tempfile.gettempdir()}: {error.strerror}; set "
            "TMPDIR to a folder with room for it"
        ) from None
    for key, (shape, dtype, offset) in places.items():
        state[key] = torch.from_numpy(np.ndarray(shape, dtype, pages, offset))
    return state


def restore_state(
    best: Tensors, trainer: core.Trainer, model: Captured, table: SparseTable
) -> None:
    dense = with_captured_strides(model, under("dense/", best), "the best epoch's state")
    trainer.store(list(dense), list(dense.values()))
    table._overwrite(_pieces(best))


def _pieces(best: Tensors) -> Iterator[list[Tensor]]:
    for number in range(sum(key.endswith("/keys") for key in best if key[0].isdigit())):
        yield [best[f"{number}/{name}"] for name in _COLUMNS]
