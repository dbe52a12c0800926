"""The sweep's file of results, and its summary."""

import json
import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from architectures_trial import Outcome, Result

LEAST_SHARE = 0.95
PASSES = (Outcome.MATCHES, Outcome.RANDOM)


def read(path: Path) -> dict[str, Result]:
    """Returns the latest result of each architecture."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {row["name"]: Result(**{**row, "outcome": Outcome(row["outcome"])}) for row in rows}


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps(asdict(result)), file=file)


def share(results: Collection[Result]) -> float:
    """Returns the share that passes, of those that train in plain PyTorch."""
    trained = [result for result in results if result.outcome != Outcome.NOT_PLAIN]
    return sum(result.outcome in PASSES for result in trained) / max(len(trained), 1)


def holds(results: Collection[Result]) -> bool:
    is_any_wrong = any(result.outcome == Outcome.WRONG for result in results)
    return share(results) >= LEAST_SHARE and not is_any_wrong


def summary(results: Collection[Result]) -> str:
    """Returns Markdown: the counts of each group, and a row for all that does not match."""
    counts = Counter((result.name.partition("/")[0], result.outcome) for result in results)
    totals = Counter(result.outcome for result in results)
    groups = dict.fromkeys(group for group, _ in counts)
    by_group = [[group, *(counts[group, outcome] for outcome in Outcome)] for group in groups]
    passed = [result for result in results if result.outcome in PASSES]
    errors = [
        result.gradient_error or 0 for result in results if result.outcome == Outcome.MATCHES
    ] or [0]
    parts = [
        _table(["", *Outcome], [*by_group, ["all", *(totals[outcome] for outcome in Outcome)]]),
        f"Of the {len(results) - totals[Outcome.NOT_PLAIN]} that train in plain PyTorch, "
        f"{len(passed)} pass ({share(results):.1%}). Of those, "
        f"{sum(result.micro_batches != 1 for result in passed)} run in micro-batches, "
        f"{sum(result.runs_python for result in passed)} run a part as Python, and "
        f"{sum(result.outcome == Outcome.MATCHES and bool(result.detail) for result in passed)} "
        "need the perturbed runs. "
        f"Where they match, the first gradient is off by {statistics.median(errors):.1g} of its "
        f"norm in the median, and by {max(errors):.1g} at most. "
        f"It took {sum(result.cpu_seconds for result in results):,.0f} CPU seconds.",
    ]
    rest = [result for result in results if result.outcome != Outcome.MATCHES]
    if rest:
        rows = [[result.name, result.outcome, first_line(result.detail)] for result in rest]
        parts.append(_table(["Architecture", "Outcome", "Why"], rows))
    return "\n\n".join(parts)


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]


def _table(head: Collection[object], rows: Collection[Collection[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    cells = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
