"""Takes a bounded sample of a data set, from several of its files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tugline._base.native import core
from tugline._data.fields import Fields
from tugline._data.files import DataFile
from tugline._data.formats import read_file
from tugline._data.reading import KEPT_SEPARATOR, Reading, Sampling

_MAX_FILES = 16


class FileSample(NamedTuple):
    file: DataFile
    chunks: list[core.Examples]
    sampling: Sampling


def some_of(files: list[DataFile]) -> list[DataFile]:
    """Evenly spaced, with the first and the last."""
    places = np.linspace(0, len(files) - 1, min(len(files), _MAX_FILES)).round().astype(int)
    return [files[place] for place in places]


def samples_of(
    files: list[DataFile],
    fields: Fields,
    blocks: int,
    keep: Sequence[str] = (),
    is_spread: bool = False,
) -> Iterator[FileSample]:
    """Samples about `blocks` blocks of 128 KB in all, without labels or bad rows."""
    chosen = some_of(files)
    total = max(1, sum(file.size for file in chosen))
    for file in chosen:
        sampling = Sampling(max(1, round(blocks * file.size / total)), is_spread)
        reading = Reading(fields, False, keep, skip_bad_rows=True, is_quiet=True, sampling=sampling)
        yield FileSample(file, list(read_file(file, reading)), sampling)


def only_for_text(fields: Fields) -> Fields:
    """Returns fields under which no cell is bad. The names stay, to help find the header."""
    names = dict.fromkeys([*fields.slots, *dict(fields.dense_widths)], 0)
    return fields.replace(slots=[], dense_widths=list(names.items()), weight=None)


def texts_in(chunks: Sequence[core.Examples], names: Sequence[str]) -> dict[str, Sequence[str]]:
    """The kept columns, which are `names`."""
    split = (row.split(KEPT_SEPARATOR) for chunk in chunks for row in chunk.ids)
    rows = [cells for cells in split if len(cells) == len(names)]
    return dict(zip(names, zip(*rows, strict=True) if rows else [()] * len(names), strict=True))


def keys_by_slot(chunks: Sequence[core.Examples], slots: int) -> list[NDArray[np.uint64]]:
    if not chunks or not slots:
        return [np.empty(0, np.uint64)] * slots
    sizes = np.concatenate([np.diff(chunk.offsets) for chunk in chunks]).reshape(-1, slots)
    owners = np.repeat(np.tile(np.arange(slots, dtype=np.int16), len(sizes)), sizes.ravel())
    keys = np.concatenate([chunk.keys for chunk in chunks])[np.argsort(owners, kind="stable")]
    return np.split(keys, sizes.sum(axis=0, dtype=np.int64).cumsum()[:-1])


def singleton_rate(keys: NDArray[np.uint64]) -> float:
    """The fraction of keys that occur once: Good-Turing's estimate of new rows' unknown keys."""
    return np.count_nonzero(counts_of(keys) == 1) / max(1, len(keys))


def counts_of(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Returns the count of each distinct key."""
    return np.unique(keys, return_counts=True)[1]
