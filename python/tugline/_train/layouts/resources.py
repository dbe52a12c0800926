"""What each rank of a job would have: threads, memory and neighbours."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch

from tugline._base.native import core
from tugline._train.options import Settings

MEBIBYTE = 1 << 20
# A job that is planned without its GPUs is taken to have hosts of eight H100s.
_GPUS_IN_A_HOST = 8
_GPU_BYTES = 80 * 10**9


@dataclass(frozen=True)
class Resources:
    threads: int
    # How many ranks take turns on each core or GPU.
    oversubscription: float
    ranks_per_host: int
    budget_bytes: float


def resources_of(ranks: int, settings: Settings, stages: core.Pipeline | core.Planner) -> Resources:
    """A cluster that is only planned has a host like this one for each CPU rank."""
    is_local, is_running = not settings.job["address"], isinstance(stages, core.Pipeline)
    if isinstance(stages, core.Pipeline) and not is_local:
        share = stages.rank_share()
    else:
        share = core.share_of_this_host(ranks if is_local else 1, settings.job["threads"])
    per_host, turns, memory = share.ranks_per_host, share.oversubscription, share.memory_bytes
    if settings.planner["on_gpus"]:
        is_there = is_running or (is_local and settings.gpus > 0)
        per_host = per_host if is_there else _GPUS_IN_A_HOST
        turns = math.ceil(per_host / settings.gpus) if is_there else 1
        # The caller's model stays on the first GPU, unless a single rank trains it in place.
        is_in_place = ranks == 1 and settings.recovery is None
        memory = max(_gpu_bytes(settings) - settings.bytes_on_gpu * (not is_in_place), 1) // turns
    budget = memory if settings.memory_mb is None else settings.memory_mb * MEBIBYTE
    return Resources(share.threads, turns, per_host, budget)


def rank_counts(settings: Settings) -> list[int]:
    """Returns the numbers of ranks that share this host's cores or GPUs evenly."""
    if (first := settings.job["gpu"]) is not None:
        most = settings.gpus - first
    else:
        most = core.share_of_this_host(1, 0).threads // (settings.job["threads"] or 1)
    return [n for n in range(1, max(most, 1) + 1) if most % n == 0]


def _gpu_bytes(settings: Settings) -> int:
    if settings.target.device.type == "cuda":
        with suppress(RuntimeError, AssertionError):
            return int(torch.cuda.get_device_properties(settings.job["gpu"]).total_memory)
    return _GPU_BYTES
