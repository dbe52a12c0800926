"""`tugline.DataLoader`."""

from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._capture.side_effects import seed_from_torch
from tugline._train.loading.source import Source, seed_of
from tugline._train.options import MAX_SEED


@dataclass(frozen=True, eq=False)
class LazyBatch:
    """A batch of a `DataLoader` that nobody has read yet. `indices` are those of its examples."""

    indices: list[int]
    loader: "DataLoader" = field(repr=False)
    source: Source = field(repr=False)
    # The loader's seed and epoch.
    key: tuple[int, int] = field(repr=False)

    def __len__(self) -> int:
        return len(self.indices)

    def load(self) -> Any:
        """Reads and collates the whole batch in this process."""
        return self.collate(self.source.read(self.indices, self.key))

    def collate(self, examples: list[Any]) -> Any:
        return self.source.collate(examples, (*self.key, self.indices[0], len(self)))[0]


def loaded(batch: Any) -> Any:
    return batch.load() if isinstance(batch, LazyBatch) else batch


class DataLoader:
    """Gives batches for `Pipeline.step`, of which each replica reads its own rows.

    The batches depend on the arguments and the epoch, and not on the pipeline's layout. That
    includes the random numbers that the dataset draws from torch, NumPy and Python. Each iteration
    is a new epoch, except that one after `load_state_dict` goes on where the saved one was.

    Args:
        dataset: It has `__len__` and `__getitem__`. The replicas get a copy in each epoch.
        batch_size: The examples of a step, over all replicas.
        shuffle: Whether each epoch has a new random order.
        collate_fn: Makes a batch from a list of examples. By default it is torch's.
        drop_last: Whether an epoch's last batch is left out if it is short.
        seed: By default it follows `torch.manual_seed`.

    Raises:
        ConfigError: An argument cannot be used.
    """

    __module__ = "tugline"

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, IterableDataset):
            raise ConfigError(
                f"dataset must have __len__ and __getitem__, and is a {type(dataset).__name__}; "
                "give pipe.step the batches of a stream directly"
            )
        if collate_fn is not None and not callable(collate_fn):
            raise ConfigError(f"collate_fn must be callable, not a {type(collate_fn).__name__}")
        self.dataset = dataset
        self.batch_size = checks.whole_number("batch_size", batch_size, 1)
        self._shuffle = checks.flag("shuffle", shuffle)
        self._collate_fn = collate_fn or default_collate
        self._drop_last = checks.flag("drop_last", drop_last)
        seed = seed_from_torch() if seed is None else seed
        self._seed = checks.whole_number("seed", seed, 0, MAX_SEED)
        # The next batch begins at this position in this epoch's order.
        self._epoch = self._position = 0
        self._has_begun = False

    @property
    def epoch(self) -> int:
        """The number of epochs that are over. One is over once it has given its last batch."""
        return self._epoch

    def __len__(self) -> int:
        return -(-self._count_examples(0) // self.batch_size)

    def __iter__(self) -> Iterator[LazyBatch]:
        if self._has_begun:
            self._epoch, self._position, self._has_begun = self._epoch + 1, 0, False
        return self._batches()

    def state_dict(self) -> dict[str, int]:
        """Returns the position after the last batch that it has given."""
        place = {"epoch": self._epoch, "position": self._position}
        return place | {"seed": self._seed, "examples": len(self.dataset)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Raises a ConfigError if the state is from the middle of a dataset of another size."""
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
            raise ConfigError(f"state must come from a DataLoader's state_dict, not {state!r:.80}")
        epoch, position, seed = (
            checks.whole_number(f"state[{name!r}]", state[name], 0, highest)
            for name, highest in (
                ("epoch", None),
                ("position", state["examples"]),
                ("seed", MAX_SEED),
            )
        )
        if position and state["examples"] != len(self.dataset):
            raise ConfigError(
                f"the state is of a dataset with {state['examples']} examples, and this one has "
                f"{len(self.dataset)}"
            )
        self._epoch, self._position, self._seed, self._has_begun = epoch, position, seed, False

    def _count_examples(self, position: int) -> int:
        left = len(self.dataset) - position
        return left - left % self.batch_size if self._drop_last else left

    def _batches(self) -> Iterator[LazyBatch]:
        key, start, size = (self._seed, self._epoch), self._position, len(self.dataset)
        source, end = Source(self.dataset, self._collate_fn), start + self._count_examples(start)
        generator = torch.Generator().manual_seed(seed_of(*key))
        order = torch.randperm(size, generator=generator, device="cpu") if self._shuffle else None
        if start == end:
            self._epoch, self._position = key[1] + 1, 0
        for first in range(start, end, self.batch_size):
            last = min(first + self.batch_size, end)
            self._has_begun = last < end
            self._epoch, self._position = (key[1], last) if last < end else (key[1] + 1, 0)
            indices = [*range(first, last)] if order is None else order[first:last].tolist()
            yield LazyBatch(indices, self, source, key)
