"""Writes a job out as a graph file, and a graph for Graphviz."""

import html
from typing import Any

import graphviz
import tomli_w

from tugline._base.errors import ConfigError
from tugline._capture.blocks import Message
from tugline._jobs.files.graph_tables import INTERVALS, tables_of, without_ends
from tugline._jobs.files.jobs import GraphJob, Job, PipelineJob, PipelineTable

_ARRAYS = ("task", "edge")


def graph_file(job: Job, graph: Message, folder: str) -> str:
    """`folder` leads from the new file to the folder in which the job runs."""
    table = job.model_dump(exclude_unset=True, by_alias=True)
    if isinstance(job, PipelineJob):
        table = _as_graph_job(table, graph)
    table["folder"] = folder
    if folder == ".":
        del table["folder"]
    if job.args:
        table["args"] = job.args
    keys = [key for key in GraphJob.model_fields if key in table and key not in _ARRAYS]
    sections = [tomli_w.dumps({key: table[key] for key in keys})]
    # One at a time, because tomli-w would make short tables inline, where they are hard to edit.
    for array in _ARRAYS:
        sections += [f"[[{array}]]\n{tomli_w.dumps(item)}" for item in table.get(array, [])]
    return "\n".join(sections)


def _as_graph_job(table: dict[str, Any], graph: Message) -> dict[str, Any]:
    for key in ("replicas", "tensor_parallel"):
        if table.get(key, 1) > 1:
            raise ConfigError(f"a graph file cannot have {key}; for --graph, take that key out")
    if isinstance(count := table.get("micro_batches"), int) and count > graph["micro_steps"]:
        raise ConfigError(f"--graph writes out at most {graph['micro_steps']} micro_batches")
    ranks = 1 + max(task["rank"] for task in graph["tasks"])
    return (
        table
        | {"kind": "graph", "ranks": ranks, "micro_batches": graph["micro_steps"]}
        | {"pipeline": {key: table[key] for key in PipelineTable.model_fields if key in table}}
        | tables_of(graph)
    )


def task_name(task: Message) -> str:
    return str(task["name"] or f"task {task['id']}")


def dot_file(graph: Message) -> str:
    """A box for each rank. An edge shows its buffer, and is dashed if it has no limit."""
    graph = without_ends(graph)
    dot = graphviz.Digraph(node_attr={"shape": "box", "style": "rounded"})
    for rank in sorted({task["rank"] for task in graph["tasks"]}):
        with dot.subgraph(name=f"cluster_{rank}", graph_attr={"label": f"rank {rank}"}) as box:
            for task in graph["tasks"]:
                if task["rank"] == rank:
                    box.node(str(task["id"]), _label(task))
    for edge in graph["edges"]:
        words = [str(edge["credits"])] if edge["credits"] > 0 else []
        words += [edge["depend"].lower()] if edge["depend"] != "NORMAL" else []
        style = "solid" if edge["credits"] > 0 else "dashed"
        dot.edge(str(edge["source"]), str(edge["target"]), " ".join(words), style=style)
    return str(dot.source)


def _label(task: Message) -> Any:
    # Graphviz reads backslashes and HTML's entities even between quotes.
    lines = [graphviz.escape(html.escape(task_name(task), quote=False))]
    lines += [task["type"].capitalize()] if task["type"] != "COMPUTE" else []
    lines += [f"{key} {task[key]}" for key in INTERVALS if task[key] > 1]
    return r"\n".join(lines)
