"""Where a job's other ranks come from: child processes, a cluster or a launcher."""

import os
from dataclasses import dataclass

import torch

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.native import NODE_PROGRAM, core
from tugline._cluster.cluster import Cluster

MAX_STAGES = 64
MAX_THREADS = 1024


@dataclass
class Launched:
    launcher: str
    size: int
    listen: str
    have_served: bool = False


# Set while `tugline run` is a launcher's rank 0.
launched: Launched | None = None


def _leave_ranks_to_parent() -> None:
    global launched
    launched = None


os.register_at_fork(after_in_child=_leave_ranks_to_parent)


def callers_threads() -> int:
    """Returns torch's thread count, limited by the CPU quota, which torch ignores."""
    return min(torch.get_num_threads(), core.usable_cpus(), MAX_THREADS)


def launched_size() -> int | None:
    return None if launched is None else launched.size


def job_options(
    ranks: int,
    threads: object,
    timeout: object,
    cluster: object = None,
    *,
    alone: bool = False,
    device: object = "cpu",
) -> dict[str, object]:
    """Returns the C++ `JobOptions`. A job that is `alone` does not use a launcher's ranks."""
    if not isinstance(cluster, Cluster | None):
        raise ConfigError(f"cluster must be a tugline.Cluster, not {cluster!r:.60}")
    address = cluster.listen if cluster else ""
    if launched is not None and not alone:
        if ranks != launched.size:
            raise ConfigError(
                f"{launched.launcher} has started {launched.size} ranks, and the job needs {ranks}"
            )
        address, launched.have_served = launched.listen, True
    cluster = cluster or Cluster()
    return {
        "ranks": ranks,
        "threads": 0
        if threads is None
        else checks.whole_number("threads", threads, 1, MAX_THREADS),
        "gpu": checks.gpu_index("device", device),
        "timeout": checks.seconds("timeout", timeout),
        "node_program": NODE_PROGRAM,
        "address": address,
        "join_timeout": float(cluster.join_timeout),
        "tls": cluster.tls,
        "restarts": False,
        "saves_on_sigterm": False,
        "torch_version": str(torch.__version__),
    }
