"""Reads from the environment what torchrun, Slurm or PaddlePaddle's launcher has started."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tugline._base.errors import ConfigError
from tugline._base.native import core

Environment = Mapping[str, str]

_COORDINATOR = "TUGLINE_COORDINATOR"
_LOOPBACK = "127.0.0.1"
# Below the ports that Linux hands out by itself.
_SLURM_PORTS = range(20_000, 30_000)


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    local_rank: int
    is_one_host: bool
    # Where rank 0 is.
    host: str | None
    port: int | None
    # Whether the launcher's own TCPStore has that port.
    port_is_a_store: bool = False
    advertise: str = ""

    @property
    def coordinator_host(self) -> str:
        assert self.host is not None
        return _LOOPBACK if self.is_one_host else self.host


def find_launch(environment: Environment) -> Launch | None:
    """Returns the innermost launcher's settings, or None if this is its only process."""
    launch = _torchrun(environment) or _paddle(environment) or _slurm(environment)
    if launch is None or launch.size == 1:
        return None
    if launch.rank >= launch.size:
        raise ConfigError(f"{launch.launcher} gives rank {launch.rank} of only {launch.size} ranks")
    if chosen := environment.get(_COORDINATOR):
        host, port = _address(_COORDINATOR, chosen)
        return replace(launch, host=host, port=port, is_one_host=False, port_is_a_store=False)
    if launch.port is None or (launch.host is None and not launch.is_one_host):
        raise ConfigError(
            f"{launch.launcher} has started {launch.size} ranks, and does not say where rank 0 is; "
            f"set {_COORDINATOR} to a HOST:PORT of its machine"
        )
    return replace(launch, host=launch.host or _LOOPBACK)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _torchrun(environment: Environment) -> Launch | None:
    rank, size = _number(environment, "RANK"), _number(environment, "WORLD_SIZE")
    if rank is None or size is None:
        return None
    return Launch(
        "torchrun",
        rank,
        size,
        _number(environment, "LOCAL_RANK") or 0,
        _number(environment, "LOCAL_WORLD_SIZE") == size,
        environment.get("MASTER_ADDR", "").strip("[]") or None,
        _number(environment, "MASTER_PORT"),
        port_is_a_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _paddle(environment: Environment) -> Launch | None:
    if "PSERVER" in (environment.get("PADDLE_ROLE"), environment.get("TRAINING_ROLE")):
        raise ConfigError("this process has the role PSERVER; launch every rank as a TRAINER")
    rank = _number(environment, "PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK")
    listed = environment.get("PADDLE_TRAINER_ENDPOINTS", "").replace(",", " ").split()
    size = _number(environment, "PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE") or len(listed)
    if rank is None or not size:
        return None
    host, port = None, None
    # The launcher itself listens at PADDLE_MASTER, unless the variables were set by hand.
    if listed:
        host, port = _address("PADDLE_TRAINER_ENDPOINTS", listed[0])
    elif master := environment.get("PADDLE_MASTER"):
        host, port = _address("PADDLE_MASTER", master)
    hosts = {endpoint.rpartition(":")[0] for endpoint in listed}
    is_one_host = (len(listed) == size and len(hosts) == 1) or (
        _number(environment, "PADDLE_LOCAL_SIZE") == size
    )
    return Launch(
        "PaddlePaddle's launcher",
        rank,
        size,
        _number(environment, "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE") or 0,
        is_one_host,
        host,
        port,
        advertise="" if is_one_host else environment.get("PADDLE_CURRENT_ENDPOINT", ""),
    )


def _slurm(environment: Environment) -> Launch | None:
    rank = _number(environment, "SLURM_PROCID")
    size = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    step = _number(environment, "SLURM_STEP_ID", "SLURM_STEPID")
    # sbatch's own shell has these variables too, but is a single process.
    is_batch_shell = step is None and environment.get("ENVIRONMENT") == "BATCH"
    if rank is None or size is None or is_batch_shell:
        return None
    lists = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    hosts = next((environment[name] for name in lists if environment.get(name)), None)
    # Jobs and steps that share a host get different ports.
    own_port = ((_number(environment, "SLURM_JOB_ID") or 0) * 97 + (step or 0)) % len(_SLURM_PORTS)
    return Launch(
        "Slurm",
        rank,
        size,
        _number(environment, "SLURM_LOCALID") or 0,
        _number(environment, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES") == 1,
        environment.get("MASTER_ADDR") or (hosts and _first_host(hosts)),
        _number(environment, "MASTER_PORT") or _SLURM_PORTS[own_port],
    )


def _first_host(hosts: str) -> str:
    """Returns the first host of a Slurm list such as "rack[1-2]-node[03-05,09],login"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def _number(environment: Environment, *names: str) -> int | None:
    for name in names:
        if text := environment.get(name, "").strip():
            if not (text.isascii() and text.isdigit()):
                raise ConfigError(f"the variable {name} must be a whole number, not {text!r}")
            return int(text)
    return None


def _address(variable: str, text: str) -> tuple[str, int]:
    try:
        return core.parse_address(text)
    except ConfigError as error:
        raise ConfigError(f"the variable {variable}: {error}") from None
