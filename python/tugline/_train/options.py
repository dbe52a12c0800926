"""Turns the keywords of `Pipeline` into settings for the planner and the job."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tugline._base.checks import absolute_path, flag, gpu_index, one_of, positive, whole_number
from tugline._base.errors import ConfigError, suggestion
from tugline._base.native import core
from tugline._capture.side_effects import seed_from_torch
from tugline._capture.target import CPU, Target, first_gpu
from tugline._cluster.ranks import MAX_STAGES, job_options, launched_size
from tugline._train.degrees import Degrees, Mesh, given_degrees, with_defaults
from tugline._train.recovery import Recovery

# Interleaving gives a rank several parts of the model.
MAX_CUTS = 1024
# Planning simulates a step, and learns nothing more from a longer one.
MAX_PLANNED_MICRO_BATCHES = 4096
MAX_SEED = 2**64 - 1
# Under "exact" this is what "auto" means, since another number would give other bits.
USUAL_MICRO_BATCHES = 8
SCHEDULES = {
    "auto": "AUTO",
    "1f1b": "ONE_F_ONE_B",
    "gpipe": "GPIPE",
    "interleaved": "INTERLEAVED",
    "zero_bubble": "ZERO_BUBBLE",
}
NUMERICS = ("fast", "exact")
PRECISIONS = {"bfloat16": torch.bfloat16}


@dataclass
class Settings:
    """The planner changes `micro_batches`, `planner` and `job` when it chooses a layout."""

    micro_batches: int
    is_auto: bool
    # The `PipelineOptions` of messages/pipeline.proto, and the `JobOptions` of actors/system/.
    planner: dict[str, Any]
    job: dict[str, Any]
    weights: Path | None
    recovery: Recovery | None
    target: Target
    # This is what the keywords say. None, or "AUTO", leaves it to the planner.
    degrees: Degrees
    shard_weights: bool | None
    recompute: bool | None
    schedule: str
    memory_mb: float | None
    # The job goes on without the nodes that are lost and not replaced.
    may_shrink: bool
    # The GPUs that this process sees, if the job is for GPUs.
    gpus: int
    # What the caller's model takes of a GPU.
    bytes_on_gpu: int

    @property
    def chooses_micro_batches(self) -> bool:
        return self.is_auto and self.planner["fast"]

    def use_mesh(self, mesh: Mesh) -> None:
        self.planner.update(mesh.options())
        self.job["ranks"] = mesh.ranks

    @property
    def trains_in_place(self) -> bool:
        """Whether rank 0 works on the caller's own tensors. A replay would need the old values."""
        on_own_gpu = self.target.is_cuda_script and self.job["gpu"] == self.target.device.index
        is_possible = self.job["gpu"] is None or (on_own_gpu and self.job["ranks"] == 1)
        return is_possible and self.recovery is None

    @property
    def has_masters(self) -> bool:
        """Whether the optimisers update float32 copies of the 16-bit parameters."""
        return self.target.precision is not None

    @property
    def may_divide(self) -> bool:
        """Whether the keywords ask for the model to be cut into more than one stage."""
        has_stages = (self.degrees.stages or 1) > 1
        return has_stages or self.schedule == "INTERLEAVED" or "edited" in self.planner


def pipeline_settings(
    model: object,
    stages: object,
    micro_batches: object,
    split: object,
    schedule: object,
    numerics: object,
    seed: object,
    threads: object,
    timeout: object,
    clip_grad_norm: object,
    recompute: object,
    edited: dict[str, Any] | None = None,
    weights: object = None,
    cluster: object = None,
    replicas: object = None,
    recovery: object = None,
    device: object = None,
    precision: object = None,
    ranks: object = None,
    tensor_parallel: object = None,
    shard_weights: object = None,
    memory_mb: object = None,
) -> Settings:
    """`edited` is a `TaskGraph`, without its micro-steps, that replaces the schedule."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    is_auto = isinstance(micro_batches, str) and micro_batches == "auto"
    count = USUAL_MICRO_BATCHES if is_auto else whole_number("micro_batches", micro_batches, 1)
    model_device = first_gpu(itertools.chain(model.parameters(), model.buffers()))
    device = (model_device or CPU) if device is None else device
    gpus, target = _gpus_and_target(gpu_index("device", device), model_device)
    if precision is not None:
        target = replace(target, precision=PRECISIONS[one_of("precision", precision, PRECISIONS)])
    schedule = one_of("schedule", schedule, SCHEDULES)
    paths = _split_paths(model, split)
    is_fast = one_of("numerics", numerics, NUMERICS) == "fast"
    given = given_degrees(ranks, stages, replicas, tensor_parallel)
    if paths is not None and given.stages is None:
        given = replace(given, stages=_stages_for(paths, given, schedule == "interleaved"))
    degrees = with_defaults(given, cluster is not None, gpus, is_fast)
    # The job opens with the first, and the first capture decides.
    mesh, *other_meshes = degrees.meshes(degrees.ranks or 1, is_fast)
    shards = None if shard_weights is None else flag("shard_weights", shard_weights)
    recomputes = None if recompute is None else flag("recompute", recompute)
    budget = None if memory_mb is None else positive("memory_mb", memory_mb, " of MiB")
    planner: dict[str, Any] = {
        **mesh.options(),
        "split": paths or [],
        "schedule": SCHEDULES[schedule],
        "micro_batches": min(count, MAX_PLANNED_MICRO_BATCHES),
        "fast": is_fast,
        "seed": whole_number("seed", seed_from_torch() if seed is None else seed, 0, MAX_SEED),
        "clip_norm": 0.0 if clip_grad_norm is None else positive("clip_grad_norm", clip_grad_norm),
        "recompute": bool(recomputes),
    }
    if edited is not None:
        planner["edited"] = edited | {"micro_steps": count}
    elif paths is not None:
        _check_split_fits(paths, mesh.stages, schedule == "interleaved")
    files = None if weights is None else absolute_path("weights", weights)
    if not isinstance(recovery, Recovery | None):
        raise ConfigError(f"recovery must be a tugline.Recovery, not {recovery!r:.60}")
    job = job_options(mesh.ranks, threads, timeout, cluster, device=device)
    planner["on_gpus"] = job["gpu"] is not None
    may_shrink = recovery is not None and given.are_open and bool(job["address"])
    job["links_late"] = bool(other_meshes)
    job["equal_threads"] = may_shrink and not is_fast
    return Settings(
        count,
        is_auto,
        planner,
        job,
        files,
        recovery,
        target,
        degrees,
        shards,
        recomputes,
        SCHEDULES[schedule],
        budget,
        may_shrink,
        gpus,
        sum(parameter.nbytes for parameter in model.parameters() if parameter.is_cuda),
    )


def _gpus_and_target(first: int | None, model_device: torch.device | None) -> tuple[int, Target]:
    """How many GPUs the job finds on this host, and what its steps are captured for."""
    script = (model_device or CPU).type
    try:
        gpus, kind = (0, "cpu") if first is None else core.require_gpu(first)
    except ConfigError:
        # A job may be planned without its GPUs. Running it reports what is missing.
        gpus, kind = 0, "cpu"
    device = model_device or torch.device(kind, first or 0) if kind == "cuda" else CPU
    return gpus, Target(device, script, lacks_gpus=first is not None and gpus == 0)


def _stages_for(paths: list[str], given: Degrees, interleaves: bool) -> int:
    chunks, ranks = len(paths) + 1, given.ranks or launched_size()
    if interleaves and ranks:
        return math.gcd(chunks, ranks // ((given.replicas or 1) * (given.tensor_parallel or 1)))
    return whole_number("stages", chunks, 1, MAX_STAGES)


def _split_paths(model: nn.Module, split: object) -> list[str] | None:
    """The modules that begin stages; None for an automatic split."""
    if isinstance(split, str) and split == "auto":
        return None
    if isinstance(split, str) or not isinstance(split, Sequence):
        raise ConfigError(
            f'split must be "auto" or a list of module paths, such as ["layers.6"], not {split!r}'
        )
    if len(split) > MAX_CUTS:
        raise ConfigError(f"split names {len(split):,} modules, and the limit is {MAX_CUTS:,}")
    paths = [_module_path(model, path) for path in split]
    for path in split:
        if split.count(path) > 1:
            raise ConfigError(f"split names {path!r} twice")
    return paths


def _check_split_fits(paths: list[str], ranks: int, interleaved: bool) -> None:
    if (len(paths) + 1) % ranks != 0 if interleaved else len(paths) != ranks - 1:
        more = f", or {2 * ranks - 1}, {3 * ranks - 1} and so on to interleave"
        raise ConfigError(
            f"split names the module that begins each stage but the first, so {ranks} stages "
            f"need {ranks - 1} of them, not {len(paths)}: {paths}{more if interleaved else ''}"
        )


def _module_path(model: nn.Module, path: object) -> str:
    """The name under which capture knows the module: its first, if it has several."""
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    if not isinstance(path, str):
        raise ConfigError(f"split holds module paths as strings, such as {str(path)!r}")
    if path not in modules:
        children = ", ".join(repr(name) for name, _ in list(model.named_children())[:12])
        hint = suggestion(path, modules) or f"; its top-level modules are {children or 'none'}"
        raise ConfigError(f"split names {path!r}, which is not a module of the model{hint}")
    return next(name for name, module in modules.items() if module is modules[path])
