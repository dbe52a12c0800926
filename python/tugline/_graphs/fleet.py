"""`tugline.FleetExecutor`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._cluster.cluster import Cluster
from tugline._cluster.handles import JobLock, Node, StrPath, closer_of, tracing
from tugline._cluster.ranks import MAX_STAGES, job_options, launched_size
from tugline._graphs.program import Program, native_program
from tugline._graphs.scope import Scope, named_tensors, native_scope
from tugline._graphs.task_node import TaskNode, native_nodes


class FleetExecutor:
    """Runs graphs of task nodes, within one process or across several.

    Without a descriptor, this process gives the tasks of all ranks, and the first `init` starts the
    other ranks. With one, each rank is a process of yours, which gives its own tasks, and all make
    the same calls.

    Args:
        descriptor: `{"cur_rank": 0, "cluster_info": [(0, "127.0.0.1:7000"), (1, ...)]}`, or
            PaddlePaddle's serialised form of that.
        ranks: How many ranks to start. By default, as many as the first graph names.
        threads: The intra-op threads of each rank. By default the ranks divide the cores.
        timeout: The seconds without a heartbeat after which a rank counts as lost.
        join_timeout: The seconds that your own processes wait for each other at any call.
        cluster: Wait for nodes to join, instead of starting ranks.
    """

    __module__ = "tugline"

    def __init__(
        self,
        descriptor: bytes | Mapping[str, Any] | None = None,
        *,
        ranks: int | None = None,
        threads: int | None = None,
        timeout: float = 30.0,
        join_timeout: float = 600.0,
        cluster: Cluster | None = None,
    ) -> None:
        if descriptor is not None and cluster is not None:
            raise ConfigError("give FleetExecutor either a descriptor or a cluster, not both")
        job = job_options(_rank_count(ranks) or launched_size() or 0, threads, timeout, cluster)
        if cluster is None:
            job["join_timeout"] = checks.seconds("join_timeout", join_timeout)
        self._core = core.FleetExecutor(
            descriptor if isinstance(descriptor, bytes) else _descriptor_fields(descriptor),
            job,
        )
        self._job_lock = JobLock()
        self._close = closer_of(self, self._core, self._job_lock)

    def init(
        self,
        carrier_id: str,
        program: Program | None,
        scope: Scope,
        place: str | torch.device | None,
        num_micro_batches: int,
        task_nodes: Iterable[TaskNode],
        task_id_to_rank: Mapping[int, int] | None = None,
        inference_root_scope_vars: Iterable[str] | None = None,
        micro_scope_list: Iterable[Scope] | None = None,
    ) -> None:
        """Checks the graph, and gives it to the ranks under the name `carrier_id`.

        `scope` gets the initial state that it lacks, from `program` and the tasks' programs. After
        each run it holds the current state, and each micro scope its micro-step's named variables.
        With `place="cuda"` each rank computes on a GPU; the first call decides that for all.

        Raises:
            ConfigError: The graph is malformed or would deadlock. The message says how to fix it.
            NodeError: A rank did not start or join.
        """
        gpu = None if place is None else checks.gpu_index("place", place)
        if not isinstance(task_id_to_rank, Mapping | None):
            raise ConfigError(f"task_id_to_rank must be a dict, not {task_id_to_rank!r:.40}")
        self._job_lock.check_process("executor")
        with self._job_lock:
            self._core.init(
                checks.text("carrier_id", carrier_id),
                None if program is None else native_program(program),
                native_scope("scope", scope),
                gpu,
                checks.int32("num_micro_batches", num_micro_batches),
                native_nodes(task_nodes),
                {
                    checks.int64("a task's id", task): checks.int32("a rank", rank)
                    for task, rank in (task_id_to_rank or {}).items()
                },
                checks.names("inference_root_scope_vars", inference_root_scope_vars),
                [native_scope("each of micro_scope_list", each) for each in micro_scope_list or ()],
            )

    def run(
        self,
        carrier_id: str,
        feed: Sequence[Mapping[str, Tensor]] | None = None,
        fetch: Iterable[str] | None = None,
    ) -> list[list[Tensor]]:
        """Runs the graph once, with the GIL released.

        `feed` has a dict for each micro-step. An input that it lacks comes from the micro scope,
        and else from the root. The result has, for each micro-step, the values that `fetch` names;
        a value that the micro-step never computed is None.

        Raises:
            ConfigError: A name is unknown, an input is missing, or a tensor does not fit.
            OpError: A kernel failed on some rank. Buffers are rolled back, and the next run works.
            NodeError: A rank is lost. Only `close` can follow.
        """
        if isinstance(feed, Mapping | Tensor):
            raise ConfigError("feed must be a list, with a dict for each micro-step")
        tensors = [named_tensors("each entry of feed", entry) for entry in feed or ()]
        self._job_lock.check_process("executor")
        with self._job_lock:
            return self._core.run(
                checks.text("carrier_id", carrier_id), tensors, checks.names("fetch", fetch)
            )

    @property
    def nodes(self) -> list[Node]:
        """The processes in rank order. Only rank 0 knows them, from its first `init`."""
        with self._job_lock:
            return [Node(rank, *node) for rank, node in enumerate(self._core.nodes())]

    def trace(self, path: StrPath) -> AbstractContextManager[None]:
        """Makes rank 0 write the runs of a `with` block as one timeline of all ranks."""
        return tracing(self._core, self._job_lock, path)

    def close(self) -> None:
        """Ends the ranks that it started, or leaves the job. Later calls do nothing."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def estimate(
    task_nodes: Iterable[TaskNode],
    num_micro_batches: int,
    ranks: int | None = None,
    root_variables: Iterable[str] = (),
) -> dict[str, Any]:
    """Checks a graph as `init` does, and returns its `CostEstimate`. It starts no rank."""
    return core.estimate_graph(
        native_nodes(task_nodes),
        checks.int32("num_micro_batches", num_micro_batches),
        _rank_count(ranks),
        list(root_variables),
    )


def _rank_count(ranks: int | None) -> int:
    return 0 if ranks is None else checks.whole_number("ranks", ranks, 1, MAX_STAGES)


def _descriptor_fields(descriptor: object) -> dict[str, Any]:
    if descriptor is None:
        return {}
    if not isinstance(descriptor, Mapping) or set(descriptor) != {"cur_rank", "cluster_info"}:
        raise ConfigError(
            "the descriptor must be bytes, or a dict of cur_rank and cluster_info, not "
            f"{descriptor!r:.80}"
        )
    try:
        pairs = [
            (entry["rank"], entry["ip_port"]) if isinstance(entry, Mapping) else entry
            for entry in descriptor["cluster_info"]
        ]
        cluster = [
            {"rank": checks.int32("a rank", rank), "ip_port": checks.text("ip_port", address)}
            for rank, address in pairs
        ]
    except (KeyError, TypeError, ValueError):
        raise ConfigError("cluster_info must be a list of (rank, ip_port)") from None
    return {"cur_rank": checks.int32("cur_rank", descriptor["cur_rank"]), "cluster_info": cluster}
