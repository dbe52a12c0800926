"""Settles a pipeline's layout at its first capture, and again when it has lost ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._capture import generalise
from tugline._capture.batch import Batch
from tugline._capture.batching.analysis import candidates as batch_axes
from tugline._capture.batching.cutting import CapturedStep
from tugline._capture.batching.steps import CutStep
from tugline._train.degrees import Degrees
from tugline._train.layouts import reasons
from tugline._train.layouts.dry_planner import DryPlanner
from tugline._train.layouts.resources import resources_of
from tugline._train.layouts.search import Candidate, Layout, Search, StepFacts
from tugline._train.options import MAX_PLANNED_MICRO_BATCHES, USUAL_MICRO_BATCHES, Settings

# A forecast is rough. Above this share of the budget, the layout is compiled to find its peak.
_SURELY_FITS = 0.4
# Up to this share it may fit all the same.
_MAY_FIT = 1.1
_MAX_COMPILED_LAYOUTS = 4
# The forecast leaves out kernels' code and the programs themselves, which a small job notices.
_FIXED_BYTES = 16 << 20
# Before a refusal, other kinds of layout are tried if their forecast is near the smallest one's.
_MORE_KINDS_TO_TRY = 2
_NEAR = 1.5


@dataclass
class _Step:
    search: Search
    optimizer: dict[str, Any]
    # The first program of each capture so far, by its number of micro-batches.
    programs: dict[int, dict[str, Any]]
    # It captures the step with another number, and returns False if that changes the facts.
    capture: Callable[[int], bool] | None = None


class LayoutChooser:
    """Shared by a pipeline's training and evaluation. An evaluation before the first step gets a
    layout of its own, which that step may replace.
    """

    def __init__(self, stages: core.Pipeline | core.Planner, settings: Settings) -> None:
        self._stages, self._settings = stages, settings
        # It drops all programs and state, before the ranks that have evaluated are laid out anew.
        self.reset: Callable[[], None] = lambda: None
        self.on_layout: Callable[[], None] = lambda: None
        self.reasons: list[str] = []
        self._degrees = settings.degrees
        self._layout: Layout | None = None
        self._is_final = False
        # It is kept only if the job may have to plan again.
        self._step: _Step | None = None

    def is_open(self, trains: bool) -> bool:
        return not self._is_final and (trains or self._layout is None)

    def first_count(self, model: nn.Module) -> int:
        """Guesses the number of micro-batches, since a wrong guess takes a second capture."""
        settings, degrees = self._settings, self._degrees
        if not settings.chooses_micro_batches:
            return settings.micro_batches
        # Such a step stays uncut, which this capture finds out at no cost.
        keeps_statistics = any(
            each.training and getattr(each, "track_running_stats", False) is True
            for each in model.modules()
        )
        if keeps_statistics or (degrees.stages or 1) > 1:
            return max(USUAL_MICRO_BATCHES, 2 * (degrees.replicas or 1))
        return degrees.replicas or (degrees.ranks or 1) // (degrees.tensor_parallel or 1)

    def choose(
        self,
        capture: Callable[[int], CapturedStep],
        count: int,
        batch: Batch,
        items: int | None,
        optimizer: dict[str, Any],
        trains: bool,
    ) -> int:
        """Lays the ranks out. It calls `capture` with `count` micro-batches and perhaps with other
        numbers, and returns the one whose capture is to run.

        `items` counts the user's own micro-batches, of which `batch` is one.

        Raises:
            ConfigError: No layout fits in memory. The ranks are as they were.
        """
        settings, first = self._settings, capture(count)
        facts = _facts_of(first, batch, items, settings.chooses_micro_batches)
        resources = partial(resources_of, settings=settings, stages=self._stages)
        search = Search(first.parts[0].program, optimizer, facts, settings, resources)
        # A capture may have fewer micro-batches than it was asked for.
        asked = {items or _count_of(first, batch): count}
        programs = dict.fromkeys(asked, first.parts[0].program)

        def capture_with(wanted: int) -> bool:
            result, before = capture(wanted), replace(facts)
            made = _count_of(result, batch)
            asked[made], programs[made] = wanted, result.parts[0].program
            if wanted > 1:
                shown = _facts_of(result, batch, None, is_free=True)
                facts.rows, facts.count, facts.has_tail = shown.rows, shown.count, shown.has_tail
            return facts == before

        best, is_tight = self._best(_Step(search, optimizer, programs, capture_with))
        made = best.layout.micro_batches
        if settings.chooses_micro_batches:
            # Later batches may have more rows than this one.
            settings.micro_batches = max(asked[made], best.layout.mesh.fewest_micro_batches)
        if settings.may_shrink:
            facts.count = made
            self._step = _Step(search, optimizer, {made: programs[made]})
        if self._layout is None or is_tight or self._layout[:2] != best.layout[:2]:
            if self._layout is not None:
                self.reset()
            self._layout = None
            self._adopt(best)
            self._stages.lay_out(settings.planner)
            self.on_layout()
        self._layout, self._is_final = best.layout, trains
        return asked[made]

    def plan_again(self, ranks: int) -> str:
        """Changes the settings to the best layout for so many ranks, with the same micro-batches,
        and describes it. Raises a ConfigError if none fits.
        """
        lost = f"The job has gone on with {ranks} of its {self._settings.job['ranks']} ranks."
        self._degrees = Degrees(ranks)
        if self._step is None:
            self._settings.use_mesh(self._degrees.meshes(ranks, False)[0])
            return "a layout that the first step will choose"
        best, _ = self._best(self._step)
        self._adopt(best)
        self._layout = self._layout and best.layout
        self.reasons.insert(0, lost)
        return str(best.layout)

    def _adopt(self, candidate: Candidate) -> None:
        self._settings.use_mesh(candidate.layout.mesh)
        self._settings.planner.update(self._options_for(candidate))

    def _options_for(self, candidate: Candidate) -> dict[str, Any]:
        layout, budget = candidate.layout, candidate.resources.budget_bytes
        is_limited = self._settings.recompute is None and math.isfinite(budget)
        return self._settings.planner | {
            **layout.mesh.options(),
            "shard_weights": layout.shard_weights,
            "schedule": layout.schedule,
            "micro_batches": min(layout.micro_batches, MAX_PLANNED_MICRO_BATCHES),
            "memory_bytes": min(math.ceil(budget), 2**62) if is_limited else 0,
        }

    def _best(self, step: _Step) -> tuple[Candidate, bool]:
        """Returns the best candidate that fits, and whether it had to be compiled to know that."""
        # These have been compiled, and do not fit.
        peaks: dict[Candidate, float] = {}
        ranked = self._ranked(step)
        while (best := _next_to_try(ranked, peaks)) is not None:
            count, budget = best.layout.micro_batches, best.resources.budget_bytes
            if count not in step.programs:
                assert step.capture is not None
                if not step.capture(count):
                    ranked = self._ranked(step)
                    continue
            # The forecast takes stages to be balanced, which the user's own need not be.
            is_given = self._settings.planner["split"] or "edited" in self._settings.planner
            bound = best.peak_bytes * (best.layout.mesh.stages if is_given else 1)
            is_tight = bound + _FIXED_BYTES > _SURELY_FITS * budget
            if not is_tight or (peak := self._compiled_peak(step, best)) <= budget:
                self.reasons = reasons.for_choice(best, ranked, self._settings)
                return best, is_tight
            peaks[best] = peak
        closest = min(_smallest(ranked), key=lambda x: peaks[x] / x.resources.budget_bytes)
        raise ConfigError(reasons.refusal(closest, peaks[closest], self._settings))

    def _ranked(self, step: _Step) -> list[Candidate]:
        return step.search.ranked(self._degrees, step.programs)

    def _compiled_peak(self, step: _Step, candidate: Candidate) -> float:
        options = self._options_for(candidate)
        planner = self._stages if isinstance(self._stages, DryPlanner) else DryPlanner(options)
        planner.lay_out(options)
        planner.set_optimizer(step.optimizer)
        planner.add_program(step.programs[candidate.layout.micro_batches])
        return float(max(rank["peak_bytes"] for rank in planner.estimate(None)["ranks"]))


def _next_to_try(ranked: list[Candidate], peaks: dict[Candidate, float]) -> Candidate | None:
    """Returns the best that may fit, in view of the `peaks` of those that do not, or else one of
    the smallest.
    """

    def may_fit(candidate: Candidate) -> bool:
        alike = (each for each in peaks if each.layout.kind == candidate.layout.kind)
        error = max((peaks[each] / max(each.least_bytes, 1) for each in alike), default=0)
        return candidate.load * max(error, 1 / _MAY_FIT) <= 1

    hopeful = filter(may_fit, ranked if len(peaks) < _MAX_COMPILED_LAYOUTS else ())
    return next((x for x in chain(hopeful, _smallest(ranked)) if x not in peaks), None)


def _smallest(ranked: list[Candidate]) -> list[Candidate]:
    """All these are compiled before a refusal. They do not depend on `memory_mb`, so the need that
    a refusal names is enough.
    """
    by_kind: dict[tuple[bool, ...], Candidate] = {}
    for each in sorted(ranked, key=lambda each: (each.load, each.layout)):
        by_kind.setdefault(each.layout.kind, each)
    first, *others = by_kind.values()
    return [first, *(x for x in others[:_MORE_KINDS_TO_TRY] if x.load <= _NEAR * first.load)]


def _count_of(result: CapturedStep, batch: Batch) -> int:
    return len(result.step.split(batch) or ())


def _facts_of(result: CapturedStep, batch: Batch, items: int | None, is_free: bool) -> StepFacts:
    step, first = result.step, result.parts[0]
    dims = step.dims or next(batch_axes(batch), None)
    rows = batch.rows_along(dims) if dims else 1
    count = _count_of(result, batch)
    return StepFacts(
        rows,
        profiled_rows=math.ceil(rows / count),
        count=items or (None if is_free and not step.is_prevented else count),
        is_presplit=items is not None,
        has_tail=isinstance(step, CutStep) and step.between is not None,
        writes_buffers=generalise.writes_state(first),
        runs_python=bool(first.program.get("extensions")),
        looks_up_tables=bool(first.lookups),
    )
