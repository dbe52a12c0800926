"""`tugline.DistModelConfig`."""

import os
from contextlib import suppress
from typing import Any

import torch

from tugline._base import checks
from tugline._base.errors import ConfigError, suggestion
from tugline._base.torch_private.library import loaded_op_libraries
from tugline._cluster.cluster import Cluster
from tugline._cluster.handles import StrPath
from tugline._cluster.ranks import job_options
from tugline._graphs.program import Program, native_program
from tugline._graphs.scope import Scope, native_scope

_NUMBERS = (
    *("device_id", "mp_degree", "pp_degree", "max_in_flight", "max_queue"),
    *("mp_ring_id", "pp_upstream_ring_id", "pp_downstream_ring_id"),
)


class DistModelConfig:
    """Where a served model comes from, and how it is laid out. `DistModel.init` checks it.

    Set its fields, or give them as keywords. docs/serving.md explains each.
    """

    __module__ = "tugline"

    model_dir: StrPath = ""
    program_desc: Program | None = None
    scope: Scope | None = None
    place: str = "CPU"
    device_id: int = 0
    trainer_endpoints: list[str]
    current_endpoint: str = ""
    # These two are derived unless they are set.
    nranks: int = 1
    local_rank: int = 0
    mp_degree: int = 1
    pp_degree: int = 1
    mp_ring_id: int = -1
    pp_upstream_ring_id: int = -1
    pp_downstream_ring_id: int = -1
    enable_timer: bool = False
    cluster: Cluster | None = None
    threads: int | None = None
    timeout: float = 30.0
    max_in_flight: int = 16
    max_queue: int = 64
    kv_cache_mb: int | None = None
    max_batch_tokens: int | None = None
    restarts: bool = False

    def __init__(self, **fields: Any) -> None:
        self.trainer_endpoints = []
        for name, value in fields.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in (known := DistModelConfig.__annotations__):
            raise ConfigError(f"DistModelConfig has no field {name!r}{suggestion(name, known)}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items() if value != [])
        return f"tugline.DistModelConfig({', '.join(fields)})"


def native_config(config: DistModelConfig) -> dict[str, Any]:
    """Returns the fields of the C++ `DistModelConfig`, which checks how they combine."""
    numbers = {name: checks.int32(name, getattr(config, name)) for name in _NUMBERS}
    derived = {
        name: checks.int32(name, getattr(config, name)) if name in vars(config) else None
        for name in ("nranks", "local_rank")
    }
    for name in ("kv_cache_mb", "max_batch_tokens"):
        value = getattr(config, name)
        numbers[name] = 0 if value is None else checks.whole_number(name, value, 1, 2**31 - 1)
    restarts = checks.flag("restarts", config.restarts)
    place = checks.text("place", config.place).upper() or "CPU"
    endpoints = checks.names("trainer_endpoints", config.trainer_endpoints)
    program = None if config.program_desc is None else native_program(config.program_desc)
    has_folder = program is None and config.model_dir not in ("", None)
    folder = checks.absolute_path("model_dir", config.model_dir) if has_folder else ""
    has_scope = program is not None and config.scope is not None
    ranks = max(1, min(numbers["pp_degree"] * numbers["mp_degree"], 2**31 - 1))
    return {
        **numbers,
        **derived,
        "model_dir": os.fsencode(folder),
        "program_desc": program,
        "scope": native_scope("scope", config.scope) if has_scope else None,
        "place": place,
        "gpu_bytes": _gpu_bytes(numbers["device_id"]) if place == "GPU" else 0,
        "trainer_endpoints": endpoints,
        "current_endpoint": checks.text("current_endpoint", config.current_endpoint),
        "enable_timer": checks.flag("enable_timer", config.enable_timer),
        "extensions": {"libraries": loaded_op_libraries()},
        "job": job_options(
            ranks, config.threads, config.timeout, config.cluster, alone=bool(endpoints)
        )
        | {"restarts": restarts, "saves_on_sigterm": restarts},
    }


def _gpu_bytes(index: int) -> int:
    """Returns 0 if torch does not see that GPU. The runtime then says what is missing."""
    with suppress(RuntimeError, AssertionError):
        return int(torch.cuda.get_device_properties(index).total_memory)
    return 0
