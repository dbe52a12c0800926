"""Lists the layouts that the keywords allow, and ranks them by the cost model's forecast."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tugline._base.native import core
from tugline._train.degrees import Degrees, Mesh
from tugline._train.layouts.resources import Resources, rank_counts
from tugline._train.options import MAX_PLANNED_MICRO_BATCHES, Settings

# A layout must gain more than its handicaps, which are shares of a step, to beat a simpler one.
_FOR_MORE_PROCESSES = 0.03
_FOR_TENSOR_PARALLELISM = 0.02
_FOR_SHARDED_WEIGHTS = 0.01
_FOR_ANOTHER_CAPTURE = 0.02
# A run of a hundred steps must also win that capture's time back, which is this for each op.
_SECONDS_FOR_ANOTHER_CAPTURE = 0.5e-3 / 100
# Wider groups leave a host's fast links, and each degree takes a compilation to forecast.
_MAX_CHOSEN_TENSOR_PARALLEL = 8


class Layout(NamedTuple):
    mesh: Mesh
    shard_weights: bool
    micro_batches: int
    # As in `pb.Schedule`.
    schedule: str

    @property
    def kind(self) -> tuple[bool, ...]:
        """Which ways to divide a step it uses. The forecast errs alike for layouts of one kind."""
        return *(degree > 1 for degree in self.mesh), self.shard_weights

    def __str__(self) -> str:
        stages, replicas, width = self.mesh
        parts = [_counted(stages, "stage")] if stages > 1 else []
        if replicas > 1:
            parts.append(f"{replicas} replicas{' with sharded weights' * self.shard_weights}")
        if width > 1:
            parts.append(f"tensor parallelism over {width} ranks")
        count = _counted(self.micro_batches, "micro-batch", "es")
        return f"{', '.join(parts or ['one rank'])} and {count}"


def _counted(number: int, noun: str, ending: str = "s") -> str:
    return f"{number} {noun}{ending * (number > 1)}"


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    resources: Resources
    # With as much recomputation as the budget calls for.
    seconds: float
    recomputes: bool
    # The peak without recomputation that the user has not asked for, and the lowest that it can be.
    peak_bytes: float
    least_bytes: float

    @property
    def load(self) -> float:
        """The share of its budget that it needs at least."""
        return self.least_bytes / self.resources.budget_bytes


@dataclass
class StepFacts:
    """What the captures have shown of a step."""

    rows: int
    # The rows of the program that the model has.
    profiled_rows: int
    # The only number of micro-batches that is possible, if there is just one.
    count: int | None
    # The user's own micro-batches each have the rows.
    is_presplit: bool
    has_tail: bool
    writes_buffers: bool
    runs_python: bool
    looks_up_tables: bool


class Search:
    def __init__(
        self,
        program: dict[str, Any],
        optimizer: dict[str, Any],
        facts: StepFacts,
        settings: Settings,
        resources_of: Callable[[int], Resources],
    ) -> None:
        self.facts, self._settings, self._resources_of = facts, settings, resources_of
        self._model = core.LayoutModel(program, settings.planner, optimizer)
        self._capture_seconds = _SECONDS_FOR_ANOTHER_CAPTURE * len(program["ops"])
        members = optimizer.get("members", ())
        self._is_indivisible = any(each.get("is_indivisible") for each in members)
        self._needs_python = facts.runs_python or any(m["kind"] == "PYTHON" for m in members)

    def ranked(self, degrees: Degrees, captured: Collection[int]) -> list[Candidate]:
        """Returns the best first, whether or not they fit. `captured` has the numbers of
        micro-batches that need no further capture.
        """
        meshes = self._meshes(degrees)
        resources = {ranks: self._resources_of(ranks) for ranks in {mesh.ranks for mesh in meshes}}
        layouts = [layout for mesh in meshes for layout in self._layouts(mesh, captured)]
        found = [*filter(None, (self._forecast(x, x.mesh, resources) for x in layouts))]
        if not found:
            # Tensor parallelism was asked for, and shards nothing, or fails when it is compiled.
            whole = [(x, x.mesh._replace(tensor_parallel=1)) for x in layouts]
            found = [*filter(None, (self._forecast(*each, resources) for each in whole))]
        if self.facts.writes_buffers:
            # Replicas would have to take turns, or each begin from the same values.
            alone = [x for x in found if 1 in (x.layout.mesh.replicas, x.layout.micro_batches)]
            found = alone or found

        def handicapped(candidate: Candidate) -> float:
            layout = candidate.layout
            is_new = layout.micro_batches not in captured
            handicap = (
                _FOR_MORE_PROCESSES * (degrees.ranks is None and layout.mesh.ranks > 1)
                + _FOR_TENSOR_PARALLELISM * (layout.mesh.tensor_parallel > 1)
                + _FOR_SHARDED_WEIGHTS * layout.shard_weights
                + _FOR_ANOTHER_CAPTURE * is_new
            )
            return candidate.seconds * (1 + handicap) + self._capture_seconds * is_new

        return sorted(found, key=handicapped)

    def _meshes(self, degrees: Degrees) -> list[Mesh]:
        settings = self._settings
        is_fast, on_gpus = settings.planner["fast"], settings.planner["on_gpus"]
        is_free = degrees.ranks is None
        counts = rank_counts(settings) if degrees.ranks is None else [degrees.ranks]
        meshes = [mesh for ranks in counts for mesh in degrees.meshes(ranks, is_fast)]
        # Where nothing is short, threads serve as well as tensor parallelism, and as well as nodes
        # that would have to import torch.
        has_threads = is_free and not on_gpus and settings.memory_mb is None
        may_shard_tensors = not (has_threads or self._needs_python or self.facts.looks_up_tables)
        wishes: list[Callable[[Mesh], bool]] = [
            lambda mesh: mesh.stages == 1 or not self._is_indivisible,
            lambda mesh: mesh.replicas > 1 or not settings.shard_weights,
            lambda mesh: mesh.tensor_parallel == 1 or may_shard_tensors,
            lambda mesh: mesh.tensor_parallel <= _MAX_CHOSEN_TENSOR_PARALLEL,
            lambda mesh: mesh.ranks == 1 or not (has_threads and self._needs_python),
        ]
        for wish in wishes:
            meshes = [*filter(wish, meshes)] or meshes
        return meshes

    def _layouts(self, mesh: Mesh, captured: Collection[int]) -> Iterator[Layout]:
        settings = self._settings
        shardings = [False, True] if settings.shard_weights is None else [settings.shard_weights]
        schedules = [settings.schedule]
        if settings.schedule == "AUTO" and mesh.stages > 1 and "edited" not in settings.planner:
            schedules.append("ONE_F_ONE_B")
        for count in self._counts(mesh, captured):
            for shard_weights in shardings if mesh.replicas > 1 else [False]:
                for schedule in schedules:
                    yield Layout(mesh, shard_weights, count, schedule)

    def _counts(self, mesh: Mesh, captured: Collection[int]) -> list[int]:
        if self.facts.count is not None:
            return [self.facts.count]
        most = min(self.facts.rows, MAX_PLANNED_MICRO_BATCHES)
        rows = math.ceil(self.facts.rows / mesh.replicas)
        each = (n for n in range(1, min(rows, most) + 1) if rows % n == 0 or n.bit_count() == 1)
        counts = {min(n * mesh.replicas, most) for n in each}.union(captured)
        return sorted(n for n in counts if n >= min(mesh.fewest_micro_batches, most))

    def _forecast(
        self, layout: Layout, mesh: Mesh, by_ranks: dict[int, Resources]
    ) -> Candidate | None:
        facts, settings, resources = self.facts, self._settings, by_ranks[layout.mesh.ranks]
        rows = facts.rows if facts.is_presplit else math.ceil(facts.rows / layout.micro_batches)
        is_automatic = layout.schedule == "AUTO" and not settings.recompute
        forecast = self._model.forecast(
            **mesh._asdict(),
            on_gpus=settings.planner["on_gpus"],
            threads=resources.threads,
            oversubscription=resources.oversubscription,
            ranks_per_host=resources.ranks_per_host,
            shard_weights=layout.shard_weights,
            micro_batches=layout.micro_batches,
            scale=rows / facts.profiled_rows,
            forward_passes=2 if facts.has_tail and layout.micro_batches > 1 else 1,
            fills_bubbles=is_automatic or layout.schedule in ("ZERO_BUBBLE", "INTERLEAVED"),
            holds_all=layout.schedule == "GPIPE",
        )
        if forecast is None:
            return None
        peak, least = forecast.peak_bytes, forecast.recomputing_peak_bytes
        if settings.recompute:
            return Candidate(layout, resources, forecast.recomputing_seconds, True, least, least)
        # "auto" would spend the memory that recomputation frees on filling bubbles.
        if settings.recompute is False or (is_automatic and layout.mesh.stages > 1):
            least = peak
        excess = peak - resources.budget_bytes
        share = min(excess / (peak - least), 1) if excess > 0 and peak > least else 0
        seconds = forecast.seconds + share * (forecast.recomputing_seconds - forecast.seconds)
        return Candidate(layout, resources, seconds, share > 0, peak, least)
