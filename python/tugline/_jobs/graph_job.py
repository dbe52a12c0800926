"""Plans and runs a graph job whose tasks run the user's own programs."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import Tensor

from tugline._base.errors import ConfigError, suggestion
from tugline._capture.blocks import Message
from tugline._graphs.fleet import FleetExecutor, estimate
from tugline._graphs.program import Program
from tugline._graphs.scope import Scope
from tugline._graphs.task_node import TaskNode
from tugline._jobs.display import show_fetched, show_nodes
from tugline._jobs.entry import call_entry, each_step, length_of
from tugline._jobs.files.graph_tables import graph_of, rank_count
from tugline._jobs.files.jobs import GraphJob, TaskTable, cluster_of, place_of
from tugline._jobs.metrics import Metrics
from tugline._jobs.progress import Progress

_CARRIER = "job"


@dataclass
class GraphInputs:
    """The keys of the dict that an entry returns."""

    programs: Mapping[str, Program] = field(default_factory=dict)
    # For each step, a dict for each micro-batch.
    feeds: Iterable[Sequence[Mapping[str, Tensor]]] | None = None
    scope: Scope = field(default_factory=Scope)
    # Gets each fetched name's values, for all micro-batches of all steps.
    finish: Callable[[dict[str, list[Tensor]]], object] | None = None


def plan(job: GraphJob) -> tuple[Message, Message]:
    """The `CostEstimate` of a step, and the graph."""
    expected = estimate(_prepare(job)[1], job.micro_batches, rank_count(job))
    return expected, expected["graph"]


def run(job: GraphJob, console: Console, metrics: Metrics, trace: Path | None) -> dict[str, Any]:
    """Returns the report's metrics."""
    inputs, nodes = _prepare(job)
    expected = estimate(nodes, job.micro_batches, rank_count(job))
    feeds: Iterable[Any] = [None] if inputs.feeds is None else inputs.feeds
    kept: dict[str, list[Tensor]] = {name: [] for name in job.fetch}
    keywords = job.model_dump(exclude_unset=True, include={"threads", "timeout"})
    with FleetExecutor(ranks=rank_count(job), cluster=cluster_of(job), **keywords) as executor:
        executor.init(_CARRIER, None, inputs.scope, job.device, job.micro_batches, nodes)
        show_nodes(console, expected, executor.nodes)
        start = time.perf_counter()
        with (
            nullcontext() if trace is None else executor.trace(trace),
            Progress(console, job.steps or length_of(feeds), "micro-batches") as progress,
        ):
            for step, feed in enumerate(each_step("feeds", feeds, job.steps), 1):
                values = executor.run(_CARRIER, feed, list(kept))
                latest = {name: [row[i] for row in values] for i, name in enumerate(kept)}
                if inputs.finish is not None:
                    for name in kept:
                        kept[name] += latest[name]
                metrics.record("graph", step, _means(latest))
                seconds = time.perf_counter() - start
                progress.update(step, None, step * job.micro_batches / seconds)
    console.print(f"ran {step} step{'s' * (step > 1)} in {seconds:.1f} s")
    show_fetched(console, latest)
    if inputs.finish is not None:
        inputs.finish(kept)
    return {"graph": {"steps": step, "seconds": seconds}}


def _means(fetched: Mapping[str, Sequence[Tensor | None]]) -> dict[str, float]:
    """Averages each scalar variable over the micro-batches that produced it."""
    means = {}
    for name, values in fetched.items():
        made = [value for value in values if value is not None]
        if made and all(value.numel() == 1 and not value.is_complex() for value in made):
            means[name] = sum(float(value) for value in made) / len(made)
    return means


def _prepare(job: GraphJob) -> tuple[GraphInputs, list[TaskNode]]:
    graph = graph_of(job)
    inputs = _inputs(job)
    programs = dict(inputs.programs)
    nodes = {}
    for index, (table, task) in enumerate(zip(job.task, graph["tasks"], strict=True)):
        try:
            nodes[task["id"]] = _task_node(table, task["id"], programs)
        except ConfigError as error:
            raise ConfigError(f"{place_of('task', index, table.name)}: {error}") from None
    for edge in graph["edges"]:
        nodes[edge["source"]].add_downstream_task(edge["target"], edge["credits"], edge["depend"])
        nodes[edge["target"]].add_upstream_task(edge["source"], edge["credits"], edge["depend"])
    return inputs, list(nodes.values())


def _inputs(job: GraphJob) -> GraphInputs:
    if job.entry is None:
        if job.args:
            raise ConfigError("there are [args], but no 'entry' to take them")
        return GraphInputs()
    inputs = call_entry(job, GraphInputs)
    if not isinstance(inputs.programs, Mapping) or not all(
        isinstance(name, str) and isinstance(program, Program)
        for name, program in inputs.programs.items()
    ):
        raise ConfigError(f"the programs that {job.entry} returns must be Programs, by name")
    return inputs


def _task_node(table: TaskTable, task_id: int, programs: dict[str, Program]) -> TaskNode:
    program = None if table.program is None else _find_program(table.program, programs)
    # With a max_run_times of 0, a task fires as often as the graph makes it.
    if table.role is None:
        node = TaskNode(program, table.rank, 0, task_id=task_id)
    elif program is None:
        raise ConfigError("'role' chooses among the ops of a 'program', and there is none")
    else:
        ops = [op for op in program.ops if op.role == table.role]
        node = TaskNode(table.role, ops, table.rank, task_id, 0)
    if (table.condition is not None) != (table.type.lower() == "cond"):
        raise ConfigError("a Cond, and no other type, needs a 'condition': a bool variable's name")
    node.set_type(table.type)
    node.set_name(table.name or "")
    node.set_cond_var_name(table.condition or "")
    node.set_run_pre_steps(table.run_per_steps)
    node.set_run_at_offset(table.run_at_offset)
    node.set_reply_up_per_steps(table.reply_up_per_steps)
    node.set_send_down_per_steps(table.send_down_per_steps)
    node.set_priority(table.priority, table.group_size)
    return node


def _find_program(name: str, programs: dict[str, Program]) -> Program:
    """Adds a file's program to `programs`, so that it is read once."""
    if name not in programs:
        if not os.access(name, os.F_OK):
            raise ConfigError(
                f"program = {name!r} is neither one of the entry's programs nor a file"
                + suggestion(name, programs)
            )
        programs[name] = Program.load(name)
    return programs[name]
