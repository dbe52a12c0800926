"""Says why a layout was chosen, or why there is none."""

import math

from tugline._train.layouts.resources import MEBIBYTE
from tugline._train.layouts.search import Candidate
from tugline._train.options import Settings

_MAX_RIVALS = 3


def for_choice(best: Candidate, ranked: list[Candidate], settings: Settings) -> list[str]:
    """`ranked` has all candidates, the best first. Those before `best` do not fit."""
    # Schedules are compared later, by simulation.
    layouts = {each.layout[:3] for each in ranked}
    budget = _budget(best, settings)
    lines = []
    is_uncut = all(each.layout.micro_batches == 1 for each in ranked)
    if is_uncut and settings.degrees.ranks is None and best.layout.mesh.ranks == 1:
        lines.append("Stages would only take turns, so there is one, with all threads.")
    if len(layouts) > 1:
        threads = best.resources.threads
        each = f", on {threads} thread{'s' * (threads > 1)} a rank" * (
            not settings.planner["on_gpus"]
        )
        lines.append(
            f"Of {len(layouts)} layouts, the cost model chooses {best.layout}{each}: about "
            f"{_duration(best.seconds)} a step, within {budget}."
        )
    if best.recomputes and not settings.recompute:
        lines.append(f"Stages recompute as much of the forward pass as it takes to keep {budget}.")
    place = ranked.index(best)
    fitting = {each.layout[:3] for each in ranked[place:] if each.load <= 1} | {best.layout[:3]}
    if first := next((each for each in ranked[:place] if each.layout[:3] not in fitting), None):
        lines.append(f"With {first.layout} it would take {_duration(first.seconds)}, but not fit.")
    seen = {best.layout[:2]}
    for rival in ranked[place:]:
        if rival.layout[:2] not in seen and rival.load <= 1 and len(seen) <= _MAX_RIVALS:
            seen.add(rival.layout[:2])
            lines.append(f"With {rival.layout} it would take {_duration(rival.seconds)}.")
    return lines


def refusal(smallest: Candidate, peak_bytes: float, settings: Settings) -> str:
    """`smallest` is the layout that comes closest to fitting."""
    needed = math.ceil(peak_bytes / MEBIBYTE)
    ways = ["more ranks", "a smaller batch"]
    if settings.memory_mb is not None:
        ways.insert(0, f"memory_mb={needed}")
    if settings.recompute is False:
        ways.append("recompute=True")
    if settings.shard_weights is False and smallest.layout.mesh.replicas > 1:
        ways.append("shard_weights=True")
    if not settings.chooses_micro_batches:
        ways.append("more micro_batches")
    return (
        f"the job does not fit in {_budget(smallest, settings)}: it needs {needed} MiB on a rank "
        f"even with {smallest.layout}; use {', '.join(ways[:-1])} or {ways[-1]}"
    )


def _budget(candidate: Candidate, settings: Settings) -> str:
    if settings.memory_mb is not None:
        return f"memory_mb={settings.memory_mb:g}"
    whose = "its GPU" if settings.planner["on_gpus"] else "its host"
    return f"the {candidate.resources.budget_bytes / MEBIBYTE:,.0f} MiB that a rank has of {whose}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
