"""Reads Parquet files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tugline._base.errors import data_error
from tugline._base.native import core
from tugline._data.arrow import ArrayParser
from tugline._data.files import DataFile, opened
from tugline._data.reading import Reading, Sampling

_BATCH_ROWS = 8192
# A batch costs some time for each column.
_MIN_BATCH_ROWS = 256
_BATCH_CELLS = 1 << 23
# This is about as many cells as a sampled block of text has.
_SAMPLE_CELLS = 1 << 15
_SAMPLE_ROW_GROUPS = 8


def parquet_names(file: DataFile) -> list[str]:
    with _parquet(file) as parquet:
        return list(parquet.schema_arrow.names)


def read_parquet(file: DataFile, reading: Reading) -> Iterator[core.Examples]:
    with _parquet(file) as parquet:
        names = parquet.schema_arrow.names
        parser = ArrayParser(reading, file, names)
        spellings = {name: names[place] for name, place in parser.places.items()}
        columns, done = list(spellings.values()), 0
        if reading.sampling:
            batches = _sampled_batches(parquet, columns, reading.sampling)
        else:
            rows = min(_BATCH_ROWS, max(_MIN_BATCH_ROWS, _BATCH_CELLS // max(1, len(columns))))
            batches = parquet.iter_batches(rows, columns=columns, use_threads=False)
        for batch in batches:
            reading.fraction = (done + len(batch)) / max(1, parquet.metadata.num_rows)
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            parsed = parser.parse_arrays({n: arrays[s] for n, s in spellings.items()}, len(batch))
            yield from parser.examples_of(parsed, (done + 1).__add__, "row")
            done += len(batch)


def _sampled_batches(
    parquet: pq.ParquetFile, columns: list[str], sampling: Sampling
) -> Iterator[pa.RecordBatch]:
    wanted = sampling.blocks * max(16, _SAMPLE_CELLS // max(1, len(columns)))
    size, groups = max(_MIN_BATCH_ROWS, wanted // sampling.blocks), range(parquet.num_row_groups)
    blocks = -(-wanted // size)
    sizes = [parquet.metadata.row_group(group).num_rows for group in groups]
    chosen, stride = list(groups), 1
    if sampling.is_spread and sum(sizes) > size * blocks:
        count = max(_SAMPLE_ROW_GROUPS, size * blocks * len(sizes) // sum(sizes))
        chosen = np.unique(np.linspace(0, len(sizes) - 1, count).round().astype(int)).tolist()
        stride = -(-sum(sizes[group] for group in chosen) // (size * blocks))
    batches = parquet.iter_batches(size, chosen, columns, use_threads=False) if chosen else ()
    rows = 0
    for batch in islice(batches, 0, stride * blocks, stride):
        rows += len(batch)
        sampling.share_read = rows / sum(sizes)
        yield batch


@contextmanager
def _parquet(file: DataFile) -> Iterator[pq.ParquetFile]:
    with opened(file) as streams, ExitStack() as stack:
        source = streams.raw
        if streams.content is not streams.raw:
            # Parquet is read from its end, which a compressed stream cannot do.
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(streams.content, source)
        try:
            # Without a buffer size, Arrow holds whole row groups.
            yield pq.ParquetFile(source, buffer_size=1 << 18, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise data_error(file, None, None, f"cannot read it as Parquet: {error}") from None
