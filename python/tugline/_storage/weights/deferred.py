"""Tensors whose values are made only when their shard is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Deferred:
    """A lazily computed tensor. Keys that share one of these are tied."""

    # It has the value's shape and dtype, and is on the meta device.
    like: Tensor
    # Returns a tensor on the host that later reads do not modify.
    read: Callable[[], Tensor]


def made_together(
    likes: Mapping[str, Tensor], make: Callable[[], dict[str, Tensor]]
) -> dict[str, Deferred]:
    """The first read makes all the values, and each is held until it is read."""
    unread: dict[str, Tensor] = {}

    def read(key: str) -> Tensor:
        if key not in unread:
            unread.update(make())
        return unread.pop(key)

    return {key: Deferred(like, partial(read, key)) for key, like in likes.items()}
