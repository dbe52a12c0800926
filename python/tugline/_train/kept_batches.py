"""Stands for feeds that the replicas have loaded themselves, and have kept."""

from collections.abc import Callable

from torch import Tensor


class KeptBatches(list[list[Tensor]]):
    """Tensors on the meta device stand for the kept ones. A replay calls `load` for them all."""

    load: Callable[[], list[list[Tensor]]]
