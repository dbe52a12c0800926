"""Turns the [[task]] and [[edge]] tables of a job file into a `TaskGraph` message, and back."""

import itertools
from collections.abc import Sequence
from typing import Any

from tugline._base.errors import ConfigError, suggestion
from tugline._capture.blocks import Message
from tugline._cluster.ranks import MAX_STAGES
from tugline._graphs.task_node import DEPEND_TYPES
from tugline._jobs.files.jobs import GraphJob, TaskTable, place_of

TYPES = ("Compute", "Amplifier", "Start", "Cond", "Source", "Sink")
INTERVALS = ("run_per_steps", "reply_up_per_steps", "send_down_per_steps")
# These have one name in a table and in a message.
_NUMBERS = (*INTERVALS, "run_at_offset", "priority", "group_size")


def graph_of(job: GraphJob) -> Message:
    """Its tasks are in the order of the tables, and each has its `program` as its `part`."""
    ids = _task_ids(job.task)
    tasks: list[Message] = []
    for index, table in enumerate(job.task):
        place = place_of("task", index, table.name)
        tasks.append(
            table.model_dump(include={"rank", *_NUMBERS})
            | {"id": ids[index], "name": table.name or "", "part": table.program or ""}
            | {"type": _choice(place, "type", table.type, TYPES)}
        )
    by_key: dict[str | int, int] = {task["name"]: task["id"] for task in tasks if task["name"]}
    by_key |= {table.id: table.id for table in job.task if table.id is not None}
    edges = []
    for index, edge in enumerate(job.edge):
        place = place_of("edge", index)
        edges.append(
            {
                "source": _find_task(place, "from", edge.source, by_key),
                "target": _find_task(place, "to", edge.target, by_key),
                "credits": edge.buffer,
                "depend": _choice(place, "depend", edge.depend, [*map(str.lower, DEPEND_TYPES)]),
            }
        )
    pairs = [(edge["source"], edge["target"]) for edge in edges]
    if repeat := _first_repeat(pairs):
        raise ConfigError(
            f"{place_of('edge', repeat[1])} joins the same tasks as number {repeat[0] + 1}"
        )
    return {"tasks": tasks, "edges": edges}


def rank_count(job: GraphJob) -> int:
    """Without `ranks`, as many as the tasks name without a gap."""
    named = {table.rank for table in job.task}
    without_gap = next(count for count in itertools.count(1) if count not in named)
    ranks = job.ranks or min(without_gap, MAX_STAGES)
    for index, table in enumerate(job.task):
        if table.rank >= ranks:
            raise ConfigError(
                f"{place_of('task', index, table.name)}: unknown rank {table.rank}; the ranks are "
                f"0 to {ranks - 1}, and the key 'ranks' says how many there are"
            )
    return ranks


def without_ends(graph: Message) -> Message:
    """Leaves out the Source and the Sink that every graph is given."""
    return graph | {
        "tasks": [task for task in graph["tasks"] if task["id"] >= 0],
        "edges": [edge for edge in graph["edges"] if min(edge["source"], edge["target"]) >= 0],
    }


def tables_of(graph: Message) -> dict[str, list[dict[str, Any]]]:
    """Returns the tables of a pipeline's graph, whose tasks all have names. It omits defaults."""
    graph = without_ends(graph)
    names = {task["id"]: task["name"] for task in graph["tasks"]}
    tasks = [
        {"name": task["name"], "rank": task["rank"], "type": task["type"].capitalize()}
        | {"program": task["part"]}
        | {k: task[k] for k in _NUMBERS if task[k] not in (0, TaskTable.model_fields[k].default)}
        for task in graph["tasks"]
    ]
    edges = [
        {"from": names[edge["source"]], "to": names[edge["target"]], "buffer": edge["credits"]}
        for edge in graph["edges"]
    ]
    return {"task": tasks, "edge": edges}


def _task_ids(tables: list[TaskTable]) -> list[int]:
    for index, table in enumerate(tables):
        if table.id is None and table.name is None:
            raise ConfigError(f"{place_of('task', index)} needs a 'name' or an 'id'")
    for key in ("id", "name"):
        values = [getattr(table, key) for table in tables]
        if repeat := _first_repeat(values):
            first, second = repeat
            raise ConfigError(
                f"{place_of('task', second, tables[second].name)}: duplicate {key} "
                f"{values[second]!r}, which number {first + 1} also has"
            )
    taken = {table.id for table in tables}
    free = (number for number in itertools.count() if number not in taken)
    return [next(free) if table.id is None else table.id for table in tables]


def _first_repeat(values: Sequence[object]) -> tuple[int, int] | None:
    seen: dict[object, int] = {}
    for index, value in enumerate(values):
        if value is not None and seen.setdefault(value, index) != index:
            return seen[value], index
    return None


def _find_task(place: str, key: str, value: object, by_key: dict[str | int, int]) -> int:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ConfigError(f"{place}: {key} = {value!r}: it must be one task's name or id")
    if value not in by_key:
        hint = suggestion(str(value), (name for name in by_key if isinstance(name, str)))
        what = "name" if isinstance(value, str) else "id"
        raise ConfigError(f"{place}: {key} = {value!r}: no task has that {what}{hint}")
    return by_key[value]


def _choice(place: str, key: str, value: str, choices: Sequence[str]) -> str:
    """The name of the enum's value."""
    if value.upper() not in (choice.upper() for choice in choices):
        hint = suggestion(value, choices) or f"; it is one of {', '.join(choices)}"
        raise ConfigError(f"{place}: unknown {key} {value!r}{hint}")
    return value.upper()
