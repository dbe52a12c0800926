"""`tugline.SparseTable`."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tugline._base import checks
from tugline._base.errors import CheckpointError, ConfigError, Error, NodeError
from tugline._base.native import core
from tugline._cluster.cluster import Cluster
from tugline._cluster.handles import JobLock, Node, StrPath, closer_of
from tugline._cluster.ranks import callers_threads, job_options, launched_size
from tugline._sparse.arrays import as_gradients, as_keys
from tugline._sparse.journal import Journal
from tugline._sparse.options import MAX_SHARDS, table_keywords, table_options
from tugline._sparse.saved_table import SavedTable, mark_for_eviction
from tugline._sparse.saving import dump_pieces, save_table
from tugline._storage.locks import reading

Result = TypeVar("Result")

_TIMEOUT_S = 30.0


class SparseTable:
    """Rows of float32 by any 64-bit key, with their optimiser, spread over shards.

    A key gets its row when it is first used. That row depends only on `seed` and the key.
    Calls wait with the GIL released, and those of several threads run one at a time.

    Args:
        dim: The length of a row's vector.
        shards: The actors that hold the rows. Results do not depend on their number.
        optimizer: "sgd", "adagrad" and "adam" have torch's formulas and defaults, and touch only
            the rows that are pushed. A "show_click" row is [show, click, weight, vector...].
        initial_range: New values are uniform within this of 0; by default 0.01. Those of a
            "show_click" vector are between 0 and this; by default 1e-4.
        decay: For "show_click", what `shrink` multiplies show and click by; by default 0.98.
        delete_threshold: For "show_click", the least score to survive `shrink`; by default 0.8.
        delete_after_unseen_days: The days without an update that a row survives.
        processes: Start a local node for each shard. Otherwise they are in this process.
        cluster: Wait for a node for each shard to join, on this host or others.

    Raises:
        ConfigError: An argument cannot be used.
        NodeError: A node did not start, or from any method: one is lost, and its rows with it.
    """

    __module__ = "tugline"
    _starts_nodes = False

    def __init__(
        self,
        dim: int,
        shards: int = 2,
        optimizer: Literal["sgd", "adagrad", "adam", "show_click"] = "adagrad",
        lr: float = 0.05,
        seed: int = 0,
        *,
        initial_range: float | None = None,
        decay: float | None = None,
        delete_threshold: float | None = None,
        delete_after_unseen_days: int = 30,
        processes: bool = False,
        cluster: Cluster | None = None,
    ) -> None:
        given = {
            "optimizer": optimizer,
            "lr": lr,
            "seed": seed,
            "initial_range": initial_range,
            "decay": decay,
            "delete_threshold": delete_threshold,
            "delete_after_unseen_days": delete_after_unseen_days,
        }
        keywords = table_keywords(dim, given)
        self._open(*_start_server(shards, processes, cluster), keywords, owns_server=True)
        self._starts_nodes = processes and cluster is None and launched_size() is None

    @classmethod
    def load(
        cls,
        dir: StrPath,
        shards: int = 2,
        *,
        processes: bool = False,
        cluster: Cluster | None = None,
        **overrides: Any,
    ) -> Self:
        """Opens what `save` wrote, on any number of shards.

        `overrides` are keywords of the constructor, such as `lr`. They replace the saved ones.

        Raises:
            CheckpointError: A file is missing or damaged; the message names it.
        """
        table = cls.__new__(cls)
        with reading(folder := checks.absolute_path("dir", dir)):
            saved = SavedTable.read(folder)
            keywords = _overridden(saved.keywords, overrides)
            table._open(
                *_start_server(shards, processes, cluster), keywords, saved, owns_server=True
            )
        table._starts_nodes = processes and cluster is None and launched_size() is None
        return table

    @classmethod
    def _on_server(
        cls, server: core.ParameterServerJob, shard_ranks: list[int], dim: int, **keywords: Any
    ) -> Self:
        """It leaves the server open."""
        table = cls.__new__(cls)
        table._open(server, shard_ranks, table_keywords(dim, keywords), owns_server=False)
        return table

    @classmethod
    def _load_on_server(
        cls, server: core.ParameterServerJob, shard_ranks: list[int], dir: StrPath, **overrides: Any
    ) -> Self:
        saved = SavedTable.read(checks.absolute_path("dir", dir))
        table = cls.__new__(cls)
        table._open(server, shard_ranks, _overridden(saved.keywords, overrides), saved, False)
        return table

    def _open(
        self,
        server: core.ParameterServerJob,
        shard_ranks: list[int],
        keywords: dict[str, Any],
        saved: SavedTable | None = None,
        owns_server: bool = False,
    ) -> None:
        self._keywords = keywords
        # The save that the shards' next delta is relative to.
        self._base = saved
        self._journal: Journal | None = None
        self._job_lock = JobLock()
        resources = _Resources(server if owns_server else None)
        self._closer: weakref.finalize[..., Any] = closer_of(self, resources, self._job_lock)
        try:
            last = len(server.nodes()) - 1
            ranks = [checks.whole_number("a shard's rank", r, 0, last) for r in shard_ranks]
            self._resources, self._ranks = resources, ranks
            self._install(server, self._new_core(server))
            if saved is not None:
                saved.restore(self._core)
        except BaseException:
            self.close()
            raise

    def _new_core(self, server: core.ParameterServerJob) -> core.Table:
        return core.Table(server, table_options(self._keywords), self._ranks)

    def _install(self, server: core.ParameterServerJob, table: core.Table) -> None:
        self._server, self._core, self._resources.table = server, table, table
        nodes = server.nodes()
        self._nodes = [Node(rank, *nodes[rank]) for rank in self._ranks]

    @property
    def dim(self) -> int:
        return int(self._keywords["dim"])

    @property
    def width(self) -> int:
        """The width of a pulled row and of its gradient: `dim`, or `3 + dim` for "show_click"."""
        return self._core.widths()[1]

    @property
    def optimizer(self) -> str:
        return str(self._keywords["optimizer"])

    @property
    def nodes(self) -> list[Node]:
        """The process of each shard, with `rank`, `host` and `pid`."""
        return list(self._nodes)

    def pull(self, keys: ArrayLike | Tensor, create: bool = True) -> NDArray[np.float32]:
        """Copies the rows of `keys` (uint64, or the same bits as int64; [n]) into [n, width].

        Keys may repeat. Without `create` no row is added, and an unknown key gives zeros.
        """
        unknown = "NEW_ROW" if checks.flag("create", create) else "ZEROS"
        return self._pull(as_keys(keys), unknown).numpy()

    def push(self, keys: ArrayLike | Tensor, gradients: ArrayLike | Tensor) -> None:
        """Sums the `gradients` [n, width] of equal keys, and then updates each key once.

        For "show_click" a row of `gradients` is the shows and clicks to add, and then the loss's
        gradient times minus the batch size.

        Raises:
            ConfigError: The shapes do not fit, or a gradient is not finite. No row has changed.
        """
        checked = as_keys(keys)
        rows = as_gradients(gradients, len(checked), self.width)
        if self._journal is not None:
            checked, rows = checked.clone(), rows.clone()
        self._call(lambda table: table.push(checked, rows), changes=True)

    def shrink(self) -> int:
        """Ends a day: evicts stale rows, frees their memory, and returns how many they were."""
        options = table_options(self._keywords)
        return self._call(lambda table: table.shrink(options), changes=True)

    def save(self, dir: StrPath, *, delta: bool = False) -> None:
        """Writes the rows and their optimiser's state to a folder, a bounded piece at a time.

        A table that is in the folder stays whole until this one is. Other files are left alone.

        With `delta`, only what has changed since the last save or load is written. The files of
        that one are used again, by hard links if they are in another folder. The save is whole
        if they are gone or altered, or if the folder would hold twice the table.

        Raises:
            CheckpointError: The folder cannot be written.
        """
        folder, is_delta = checks.absolute_path("dir", dir), checks.flag("delta", delta)

        def save(table: core.Table) -> None:
            saved = save_table(table, self._keywords, folder, self._base if is_delta else None)
            if self._journal is not None:
                self._journal.rebase(saved)
            # An interruption must not leave a base that the shards do not count from.
            self._base = None
            table.mark_saved()
            self._base = saved

        self._call(save)

    def close(self) -> None:
        """Frees the rows, and ends the nodes. Later calls do nothing."""
        with self._job_lock:
            pass  # From a signal handler this raises, before the closer is used up.
        self._closer()

    def __len__(self) -> int:
        return self._call(core.Table.size)["rows"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"SparseTable(dim={self.dim}, shards={len(self._nodes)}, optimizer={self.optimizer!r})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model shares the table."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SparseTable cannot be pickled; use its save and load")

    @contextmanager
    def _replacing_rows(self, folder: Path) -> Iterator[Callable[[], None]]:
        """Loads a saved table beside this one, and yields a function that swaps it in."""
        saved = SavedTable.read(folder)
        for keyword in ("dim", "optimizer"):
            if saved.keywords[keyword] != self._keywords[keyword]:
                raise CheckpointError(
                    f"{folder} has rows with {keyword} {saved.keywords[keyword]!r}, and the table "
                    f"has {self._keywords[keyword]!r}"
                )

        def switch() -> None:
            self._base = saved
            self._install(self._server, new)
            if self._journal is not None:
                self._journal.start_from(saved)

        with self._using() as old:
            new = self._new_core(self._server)
            try:
                saved.restore(new)
                yield switch
            finally:
                with suppress(Error):
                    (old if self._core is new else new).close()

    def _pieces(self) -> Iterator[list[Tensor]]:
        """The keys, rows and unseen days of all rows, a bounded piece at a time."""
        with self._using() as table:
            yield from dump_pieces(table, "ALL")

    def _overwrite(self, pieces: Iterable[list[Tensor]]) -> None:
        """Replaces all rows with these, which came from `_pieces`, in the same shards."""
        with self._using() as table:
            for keys, *_ in dump_pieces(table, "ALL"):
                mark_for_eviction(table, keys)
            table.shrink(table_options(self._keywords))
            for piece in pieces:
                table.restore(piece)

    def _pull(self, keys: Tensor, unknown: str) -> Tensor:
        changes = unknown == "NEW_ROW" and self._journal is not None
        own = keys.clone() if changes else keys
        return self._call(lambda table: table.pull(own, unknown), changes)

    def _place(self) -> dict[str, Any]:
        """Its `TableSpec`."""
        return self._core.place()

    def _bytes(self) -> int:
        """Returns the memory of the shards' rows, keys and indices."""
        return self._call(core.Table.size)["bytes"]

    def _enable_recovery(self, restarts: int) -> None:
        """Lets the table recover from `restarts` lost nodes, if it started its own nodes."""
        self._journal = None
        if restarts and self._starts_nodes:
            self._journal = self._call(lambda table: Journal(table, self._base, restarts))

    def _call(self, call: Callable[[core.Table], Result], changes: bool = False) -> Result:
        lost: NodeError | None = None
        with self._using():
            while True:
                try:
                    if lost is not None:
                        self._restart(lost)
                    result = call(self._core)
                except NodeError as loss:
                    if self._journal is None:
                        raise
                    self._journal.use_restart(loss)
                    lost = loss
                    continue
                if changes and self._journal is not None:
                    self._journal.add(call)
                return result

    def _restart(self, loss: NodeError) -> None:
        """The old nodes stay until the new ones have the rows, so an interruption loses nothing."""
        assert self._journal is not None
        old, (new, _) = self._server, _start_server(len(self._ranks), True, None)
        try:
            self._base = self._journal.replay(table := self._new_core(new), loss)
            self._resources.server = new
            self._install(new, table)
        finally:
            (old if self._server is new else new).close()

    @contextmanager
    def _using(self) -> Iterator[core.Table]:
        self._job_lock.check_process("table")
        with self._job_lock:
            if not self._closer.alive:
                raise ConfigError("the table is closed")
            yield self._core


class _Resources:
    """What closing a table releases: its own server, or only its rows on a shared one."""

    def __init__(self, server: core.ParameterServerJob | None) -> None:
        self.server = server
        self.table: core.Table | None = None

    def close(self) -> None:
        if self.server is not None:
            self.server.close()
        elif self.table is not None:
            # If the server has ended, the rows are gone already.
            with suppress(Error):
                self.table.close()


def _start_server(
    shards: object, processes: object, cluster: object
) -> tuple[core.ParameterServerJob, list[int]]:
    count = checks.whole_number("shards", shards, 1, MAX_SHARDS)
    has_nodes = checks.flag("processes", processes) or cluster is not None
    ranks = list(range(1, count + 1)) if has_nodes else [0] * count
    options = job_options(
        max(ranks) + 1, callers_threads(), _TIMEOUT_S, cluster, alone=not has_nodes
    )
    return core.ParameterServerJob(options), ranks


def _overridden(saved: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    given = {**saved, **{k: value for k, value in overrides.items() if value is not None}}
    for keyword in ("dim", "optimizer"):
        if given[keyword] != saved[keyword]:
            raise ConfigError(
                f"the saved table has {keyword} {saved[keyword]!r}, and cannot change to "
                f"{given[keyword]!r}"
            )
    return table_keywords(given.pop("dim"), given)
