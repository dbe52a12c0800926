"""Puts the rows of a model's `SparseEmbedding`s into a checkpoint, and takes them out again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tugline._base.errors import CheckpointError, ConfigError, NodeError
from tugline._base.source import warn
from tugline._sparse.table import SparseTable
from tugline._train.checkpoints.folder import Checkpoint, CheckpointTransaction


def write_tables(transaction: CheckpointTransaction, tables: Mapping[str, SparseTable]) -> None:
    for path, table in tables.items():
        try:
            transaction.add_table(path, table)
        except (ConfigError, NodeError) as error:
            raise CheckpointError(f"cannot save the rows of {_named(path)}: {error}") from None


@contextmanager
def loading_tables(
    saved: Checkpoint, tables: Mapping[str, SparseTable]
) -> Iterator[Callable[[], None]]:
    """Reads all rows, and yields a function that switches the tables over to them."""
    for path in saved.tables.keys() - tables.keys():
        raise CheckpointError(
            f"{saved.folder} has rows for {_named(path)}, which the model lacks; it is of another "
            "model"
        )
    for path in tables.keys() - saved.tables.keys():
        warn(f"{saved.folder} has no rows for {_named(path)}, so its table stays as it is")
    with ExitStack() as stack:
        switches = [
            stack.enter_context(tables[path]._replacing_rows(folder))
            for path, folder in saved.tables.items()
        ]

        def switch() -> None:
            for each in switches:
                each()

        yield switch


def _named(path: str) -> str:
    return f"the SparseEmbedding {path}".strip()
