"""Times the reading of each data format on one core, from the file to hashed examples."""

import gzip
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
from rich.console import Console
from rich.table import Table

from contest import cpu_name
from tugline._data.data_table import DataTable
from tugline._data.files import DataFile, files_of
from tugline._data.schema import Schema

# Generated rows in Criteo's shape.
ROWS, REPEATS, ROUNDS = 10_000, 10, 7
SLOTS, DENSE, KEYS = 26, 13, 10_000_000


def write_files(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each with the keys of its [data] table."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, ROWS)
    dense = random.random((ROWS, DENSE)).round(4)
    keys = random.zipf(1.1, (ROWS, SLOTS)).astype(np.uint64) * 2654435761 % KEYS + 1
    slots = [str(slot + 1) for slot in range(SLOTS)]
    rows = list(zip(labels.tolist(), dense.tolist(), keys.tolist(), strict=True))

    def write(name: str, lines: list[list[str]]) -> Path:
        text = "".join(" ".join(words) + "\n" for words in lines).encode()
        path = folder / name
        path.write_bytes((gzip.compress(text, 6) if name.endswith(".gz") else text) * REPEATS)
        return path

    paddle = {"label": "click", "dense": ["dense_feature"]}
    lines = [
        [f"click:{y}", *map("dense_feature:{}".format, x), *map("{}:{}".format, slots, ids)]
        for y, x, ids in rows
    ]
    yield write("slots", lines), paddle
    yield write("slots.gz", lines), paddle
    yield write("slots, keys only", [[w[0], *w[1 + DENSE :]] for w in lines]), {"label": "click"}
    lines = [[f"1 {y} {DENSE}", *map(str, x), *map("1 {}".format, ids)] for y, x, ids in rows]
    yield write("multislot", lines), paddle | {"columns": ["click", "dense_feature", *slots]}
    yield write("libsvm", [[str(y), *map("{}:1".format, ids)] for y, _, ids in rows]), {}

    names = [f"x{place}" for place in range(DENSE)]
    table = pa.table([labels, *dense.T, *keys.T], ["click", *names, *slots])
    table = pa.concat_tables([table] * REPEATS)
    arrow_csv.write_csv(table, folder / "csv")
    pq.write_table(table, folder / "parquet", row_group_size=ROWS)
    for name in ("csv", "parquet"):
        yield folder / name, {"label": "click", "dense": names}


def seconds_to_read(schema: Schema, files: list[DataFile]) -> float:
    """Of the CPU, in all threads."""
    began = time.process_time()
    assert sum(map(len, schema.reader(files, labelled=True).chunks())) == ROWS * REPEATS
    return time.process_time() - began


def main() -> None:
    results = Table("Format", "MB on disk", "MB/s", "Rows/s", title=cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        for path, keys in write_files(Path(folder)):
            files = files_of("train", [str(path)])
            schema = Schema.infer(DataTable(train=[str(path)], **keys), files)
            seconds = min(seconds_to_read(schema, files) for _ in range(ROUNDS))
            size = path.stat().st_size / 1e6
            figures = (size, size / seconds, round(ROWS * REPEATS / seconds, -3))
            results.add_row(path.name, *(f"{figure:,.0f}" for figure in figures))
    Console().print(results)


if __name__ == "__main__":
    main()
