"""Reads a job's training files once, holds some rows out, and serves the rest to each epoch."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import xxhash

from tugline._base.errors import DataError, Error
from tugline._base.native import core
from tugline._ctr.inputs import Inputs
from tugline._data.samples import keys_by_slot, singleton_rate
from tugline._jobs.files.jobs import CtrJob

_DEFAULT_VALIDATION = 0.1
SAMPLE_ROWS = 1 << 16
SAMPLE_BYTES = 64 << 20


class TrainingRows:
    """The counts and the sample cover the rows read so far, except those held out."""

    def __init__(self, job: CtrJob, inputs: Inputs) -> None:
        self._job, self._inputs = job, inputs
        self.reader = inputs.schema.reader(inputs.train, True, job.data.skip_bad_rows)
        self._unread = self.reader.chunks()
        self.count = self.clicks = self.held_out = 0
        self.seconds = self._weight = self._weight_of_clicks = 0.0
        self.sample = core.ExampleSample(SAMPLE_ROWS, SAMPLE_BYTES)
        fraction = job.data.validation or (
            _DEFAULT_VALIDATION if job.train.epochs == "auto" else None
        )
        self._hold_out = core.HoldOut(fraction) if isinstance(fraction, float) else None
        self._held = _new_cache() if self._hold_out else None
        # Without a shuffle or a hold-out, each epoch can simply read the files again.
        self._cache = _new_cache() if inputs.choices.mixes or self._hold_out else None

    def read(self, until: int | None = None, on_block: Callable[[], object] = lambda: None) -> None:
        """Continues reading, up to `until` rows or to the end."""
        began = time.perf_counter() - self.seconds
        for chunk in self._unread if until else _read_ahead(self._unread):
            with _reporting_writes():
                self._add(chunk)
            self.seconds = time.perf_counter() - began
            on_block()
            if until is not None and self.count >= until:
                return
        with _reporting_writes():
            for cache in filter(None, (self._cache, self._held)):
                cache.finish()
        if self._inputs.train and not self.count:
            raise DataError("[data]: the files of train have no examples")
        if self._inputs.train and self._held and not self.held_out:
            raise DataError(f"[data]: {self.count} rows are too few to hold any out for validation")

    def _add(self, chunk: core.Examples) -> None:
        if self._hold_out and self._held:
            self._held.add(held := self._hold_out.take_from(chunk))
            self.held_out += len(held)
        if self._cache:
            self._cache.add(chunk)
        self.sample.add(chunk)
        is_click = chunk.labels > 0
        weights = chunk.weights if len(chunk.weights) else np.ones(len(chunk))
        self.count += len(chunk)
        self.clicks += int(is_click.sum())
        self._weight += float(weights.sum(dtype=float))
        self._weight_of_clicks += float(weights[is_click].sum(dtype=float))

    @property
    def rate(self) -> float:
        return self._weight and self._weight_of_clicks / self._weight

    @cached_property
    def singleton_rates(self) -> dict[str, float]:
        """Each slot's fraction of keys that occur once in the sample. All rows must be read."""
        slots = self._inputs.schema.slots
        by_slot = zip(slots, keys_by_slot([self.sample.examples()], len(slots)), strict=True)
        return {name: singleton_rate(keys) for name, keys in by_slot if len(keys)}

    @property
    def per_epoch(self) -> int:
        """The number of rows in an epoch, which is approximate if negatives are down-sampled."""
        return self.clicks + round((self.count - self.clicks) * self._job.data.negative_keep_rate)

    def for_epoch(self, number: int) -> core.ExampleSource:
        if self._cache is None:
            return core.ExampleSource(self.reader.chunks())
        seed = xxhash.xxh3_64_intdigest(str(number).encode(), self._job.train.seed)
        return self._cache.source(seed if self._inputs.choices.mixes else None)

    def for_validation(self) -> core.ExampleSource | None:
        if self._held:
            return self._held.source(None)
        if files := self._inputs.validation:
            reader = self._inputs.schema.reader(files, True, self._job.data.skip_bad_rows)
            return core.ExampleSource(reader.chunks())
        return None


def _read_ahead(chunks: Iterator[core.Examples]) -> Iterator[core.Examples]:
    """The next block is parsed while the caller stores this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, chunks, None)
        while (chunk := coming.result()) is not None:
            coming = pool.submit(next, chunks, None)
            yield chunk


def _new_cache() -> core.ExampleCache:
    # It has no name, so nothing is left behind however the job ends.
    with _reporting_writes(), tempfile.TemporaryFile() as file:
        return core.ExampleCache(file.fileno())


@contextmanager
def _reporting_writes() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot keep the parsed rows in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR "
            "to a folder with about as much room as the data takes uncompressed"
        ) from None
