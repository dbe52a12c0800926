"""A replica's share of a batch. This runs on the ranks of its first stage."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle
from torch import Tensor

from tugline._base.errors import ConfigError
from tugline._capture.batch import Batch
from tugline._train.fingerprint import digest_of
from tugline._train.loading.source import Source, UnshareableError
from tugline._train.packed import pack

_CACHE_LINE_BYTES = 64
_MAX_RECEIVED_SOURCES = 4

# A tensor's path in the batch, and one of its dimensions.
Axis = tuple[str, int]


@dataclass
class Summary:
    """What rank 0 learns of a share."""

    # Each tensor's path, dtype and number of dimensions, and the batch's other leaves.
    kind: str
    # The sizes on all dimensions but the first.
    sizes: dict[Axis, int]
    # The tensors that rank 0 has asked for, by path.
    columns: dict[str, Tensor]
    digest: bytes


def kind_of(batch: Batch, rows: int) -> str:
    """Raises UnshareableError unless the batch is only the rows of its tensors."""
    for path, tensor in batch.tensors.items():
        if not (tensor.is_cpu and tensor.is_contiguous() and tensor.shape[:1] == (rows,)):
            raise UnshareableError(f"{path} is not a contiguous CPU tensor with a row per example")
    for path, leaf in batch.other_leaves.items():
        if not isinstance(leaf, bool | int | float | str | None):
            raise UnshareableError(f"{path} is a {type(leaf).__name__}, and not a tensor")
    return repr(
        [[(path, t.dtype, t.dim()) for path, t in batch.tensors.items()], batch.other_leaves]
    )


class Share:
    def __init__(
        self, source: Source, examples: list[Any], micro_batches: list[tuple[int, int]]
    ) -> None:
        """Each of the micro-batches has its first row in the whole batch, and its count of rows."""
        self._source, self._examples, self._micro_batches = source, examples, micro_batches
        self.tensors: dict[str, Tensor] = {}

    def collate(self, columns: list[str], digests: bool, widest: Sequence[bytes] = ()) -> Summary:
        """With the `widest` examples of other shares, it pads as the whole batch would."""
        others = [*map(pickle.loads, widest)]
        kind, tensors = self._collated([*self._examples, *others])
        own = self.tensors = {path: t[: len(self._examples)] for path, t in tensors.items()}
        if others:
            again = self._collated([*others, *self._examples])[1].values()
            if digest_of(t[len(others) :] for t in again) != digest_of(own.values()):
                raise UnshareableError("collate_fn does not keep the examples in their order")
        digest = digest_of(own.values()) if digests else b""
        return Summary(kind, _sizes_of(own), {p: own[p] for p in columns if p in own}, digest)

    def columns(self) -> dict[str, Tensor]:
        return self.tensors

    def widest(self, axes: list[Axis]) -> list[bytes]:
        """Returns examples that, by themselves, give the share its sizes on those axes."""
        sizes, left, found = _sizes_of(self.tensors), set(axes), []
        for example in self._examples:
            own = _sizes_of(self._collated([example])[1]) if left else {}
            if reached := {axis for axis in left if own.get(axis) == sizes[axis]}:
                found.append(cloudpickle.dumps(example))
                left -= reached
        return found

    def feeds(self) -> list[Tensor]:
        """Returns the tensors of each micro-batch in turn."""
        feeds, taken = [], 0
        for first_row, rows in self._micro_batches:
            feeds += [_placed(t[taken : taken + rows], first_row) for t in self.tensors.values()]
            taken += rows
        return feeds

    def _collated(self, examples: list[Any]) -> tuple[str, dict[str, Tensor]]:
        tree, is_random = self._source.collate(examples, ())
        if is_random:
            raise UnshareableError("collate_fn draws random numbers for the whole batch")
        try:
            batch = Batch(tree)
        except ConfigError as error:
            raise UnshareableError(str(error)) from None
        return kind_of(batch, len(examples)), batch.tensors


def _sizes_of(tensors: dict[str, Tensor]) -> dict[Axis, int]:
    return {(path, dim): t.shape[dim] for path, t in tensors.items() for dim in range(1, t.dim())}


def _placed(rows: Tensor, first_row: int) -> Tensor:
    """Gives rows their offset in the whole batch's cache lines, which can choose kernels."""
    offset = first_row * rows[0].nbytes % _CACHE_LINE_BYTES
    if rows.data_ptr() % _CACHE_LINE_BYTES == offset:
        return rows
    lead = offset // rows.itemsize
    return rows.new_empty(lead + rows.numel())[lead:].view(rows.shape).copy_(rows)


# These are by digest. Rank 0 reads the caller's own dataset, and the other ranks read copies.
own_sources: WeakValueDictionary[str, Source] = WeakValueDictionary()
_received: OrderedDict[str, Source] = OrderedDict()
# This has the latest share of each pipeline.
latest_shares: dict[int, Share] = {}


@dataclass
class Reading:
    """The examples that make a new share."""

    digest: str
    indices: list[int]
    key: tuple[int, ...]
    micro_batches: list[tuple[int, int]]


@dataclass
class Request:
    """A callback that calls a method of the rank's share. Its reply is None without the dataset."""

    pipeline: int
    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    reading: Reading | None = None

    def run(self, dumped: list[Tensor]) -> list[Tensor]:
        """Returns the reply, and then the feeds."""
        if (reading := self.reading) is not None:
            latest_shares.pop(self.pipeline, None)
            if (source := _source_with(reading.digest, dumped)) is None:
                return [pack(None)]
            examples = source.read(reading.indices, reading.key)
            latest_shares[self.pipeline] = Share(source, examples, reading.micro_batches)
        share = latest_shares[self.pipeline]
        return [pack(self.method(share, *self.arguments)), *share.feeds()]


def _source_with(digest: str, dumped: list[Tensor]) -> Source | None:
    if (source := own_sources.get(digest) or _received.get(digest)) is None and dumped:
        source = _received[digest] = Source.load(dumped)
        while len(_received) > _MAX_RECEIVED_SOURCES:
            _received.popitem(last=False)
    return source
