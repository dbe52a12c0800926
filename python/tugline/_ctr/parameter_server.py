"""Where a click-through job's workers and table shards run."""

import math
from dataclasses import dataclass

from tugline._base.checks import gpu_index
from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._capture.blocks import Message
from tugline._cluster.ranks import job_options, launched_size
from tugline._jobs.files.jobs import CtrJob, cluster_of

_AUC_BUCKETS = 2**18


@dataclass(frozen=True)
class Layout:
    worker_ranks: list[int]
    shard_ranks: list[int]

    @property
    def ranks(self) -> int:
        return 1 + max(self.worker_ranks + self.shard_ranks)


def first_gpu(job: CtrJob) -> int | None:
    return gpu_index("[train]: device", job.train.device)


def layout_of(job: CtrJob) -> Layout:
    workers, shards = job.train.workers, job.train.shards
    if (launched := launched_size()) is not None:
        if "workers" in job.train.model_fields_set and workers != launched:
            raise ConfigError(
                f"[train]: workers = {workers}, but the launcher has started {launched} ranks; "
                "leave the key out"
            )
        workers = launched
    spread = Layout(list(range(workers)), [shard % workers for shard in range(shards)])
    if launched is not None or job.cluster is not None:
        return spread
    if job.train.processes:
        return Layout(list(range(workers)), list(range(workers, workers + shards)))
    # GPU workers get a process each, or one's allocation may block another's transfer.
    return Layout([0] * workers, [0] * shards) if first_gpu(job) is None else spread


def server_options(job: CtrJob, layout: Layout) -> dict[str, object]:
    options = job_options(
        layout.ranks, job.train.threads, job.timeout, cluster_of(job), device=job.train.device
    )
    return options | {"saves_on_sigterm": job.checkpoint is not None}


def trainer_options(job: CtrJob, layout: Layout, server: core.ParameterServerJob) -> Message:
    """A `TrainerOptions`, less the sizes that the data decides."""
    train, nodes = job.train, server.nodes()
    hosts = [nodes[rank][0] for rank in layout.worker_ranks]
    # The thread count affects rounding, so all workers get the same.
    threads = min(server.default_threads(layout.worker_ranks, rank) for rank in layout.worker_ranks)
    options: Message = {
        "worker_ranks": layout.worker_ranks,
        "mean_pooling": job.model.pooling == "mean",
        "dense_mode": train.dense_mode.upper(),
        "k": train.k,
        "seed": train.seed,
        "negative_keep_rate": job.data.negative_keep_rate,
        "memory_bytes": max(1, int(train.memory_mb * 2**20)),
        "threads": train.threads or threads,
        "auc_buckets": _AUC_BUCKETS,
    }
    if (gpu := first_gpu(job)) is not None:
        options["first_gpu"] = gpu
        options["worker_places"] = [hosts[:i].count(host) for i, host in enumerate(hosts)]
        options["gpu_memory_bytes"] = math.ceil((train.gpu_memory_mb or 0) * 2**20)
    return options
