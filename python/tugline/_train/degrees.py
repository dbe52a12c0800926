"""Which of a layout's degrees the keywords of `Pipeline` fix, and which the planner chooses."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tugline._base.checks import whole_number
from tugline._base.errors import ConfigError
from tugline._cluster.ranks import MAX_STAGES, launched_size

# Each rank has a link to every other.
MAX_RANKS = 256
_USUAL_STAGES = 2


class Mesh(NamedTuple):
    # The ranks along one pipeline, each of which may hold several chunks of the model.
    stages: int = 1
    replicas: int = 1
    tensor_parallel: int = 1

    @property
    def ranks(self) -> int:
        return math.prod(self)

    @property
    def fewest_micro_batches(self) -> int:
        """With fewer, a replica would be idle, or its stages would only take turns."""
        return self.replicas * min(self.stages, 2)

    def options(self) -> dict[str, int]:
        """Returns its fields of `pb.PipelineOptions`."""
        return {
            "ranks": self.stages,
            "replicas": self.replicas,
            "tensor_parallel": self.tensor_parallel,
        }


@dataclass(frozen=True)
class Degrees:
    """None leaves a number to the planner. Without `ranks` it starts its own, on this host."""

    ranks: int | None = None
    stages: int | None = None
    replicas: int | None = None
    tensor_parallel: int | None = None

    @property
    def are_open(self) -> bool:
        return (self.stages, self.replicas, self.tensor_parallel) == (None, None, None)

    def meshes(self, ranks: int, may_shard_tensors: bool) -> list[Mesh]:
        """Returns the meshes of so many ranks that have these degrees, the deepest first."""
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        widths = (
            [self.tensor_parallel or 1]
            if self.tensor_parallel or not may_shard_tensors
            else divisors
        )
        return [
            Mesh(stages, ranks // (stages * width), width)
            for stages in reversed(divisors)
            for width in widths
            if ranks % (stages * width) == 0
            and stages <= MAX_STAGES
            and self.stages in (None, stages)
            and self.replicas in (None, ranks // (stages * width))
        ]


def given_degrees(
    ranks: object, stages: object, replicas: object, tensor_parallel: object
) -> Degrees:
    def checked(keyword: str, value: object, highest: int) -> int | None:
        return None if value is None else whole_number(keyword, value, 1, highest)

    return Degrees(
        checked("ranks", ranks, MAX_RANKS),
        checked("stages", stages, MAX_STAGES),
        checked("replicas", replicas, MAX_RANKS),
        checked("tensor_parallel", tensor_parallel, MAX_RANKS),
    )


def with_defaults(given: Degrees, has_cluster: bool, gpus: int, is_fast: bool) -> Degrees:
    """Fills in what follows from the keywords. `gpus` counts those of this host that a job uses."""
    if given.ranks is not None:
        _check_fit(given, given.ranks, is_fast)
        return given
    replicas = given.replicas or 1
    if (launched := launched_size()) is not None:
        if given.meshes(launched, is_fast):
            return replace(given, ranks=launched)
        if launched % replicas != 0:
            raise ConfigError(
                f"the launcher has started {launched} ranks, which {replicas} replicas cannot share"
            )
    elif given.are_open and not has_cluster:
        return given
    # Two processes would only take turns on one GPU.
    are_few = not has_cluster and 0 < gpus < _USUAL_STAGES * replicas
    stages = given.stages or (1 if given.tensor_parallel or are_few else _USUAL_STAGES)
    mesh = Mesh(stages, replicas, given.tensor_parallel or 1)
    if mesh.ranks > MAX_RANKS:
        each = f" on {mesh.tensor_parallel} ranks each" if mesh.tensor_parallel > 1 else ""
        raise ConfigError(
            f"{replicas} replicas of {stages} stages{each} are more than the {MAX_RANKS} ranks of "
            "a job"
        )
    return Degrees(mesh.ranks, *mesh)


def _check_fit(given: Degrees, ranks: int, is_fast: bool) -> None:
    if given.meshes(ranks, is_fast):
        return
    fixed = {name: n for name in Mesh._fields if (n := getattr(given, name)) is not None}
    listed = " and ".join(f"{name}={n}" for name, n in fixed.items())
    product = math.prod(fixed.values())
    if ranks % product != 0:
        reason = f"that is no multiple of {product}"
    elif given.stages and given.replicas and not given.tensor_parallel:
        reason = 'numerics="exact" has tensor parallelism only if you give tensor_parallel'
    elif given.stages:
        reason = f"those make {product}"
    else:
        reason = f"that would take more than {MAX_STAGES} stages"
    raise ConfigError(f"ranks={ranks} cannot be laid out with {listed}: {reason}")
