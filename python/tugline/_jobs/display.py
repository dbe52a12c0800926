"""Shows a job's plan, and what it has fetched."""

import re
from collections.abc import Mapping, Sequence

from rich import filesize
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

from tugline._capture.blocks import Message
from tugline._cluster.handles import Node
from tugline._jobs.files.graph_files import task_name
from tugline._jobs.files.graph_tables import without_ends
from tugline._train.layouts.resources import MEBIBYTE
from tugline._train.options import SCHEDULES

_MAX_SHOWN_VALUES = 8


def show_nodes(console: Console, estimate: Message, nodes: Sequence[Node]) -> None:
    """A running job's plan, in brief."""
    table = _table(["rank", "pid", "runs"], ["ops", "parameters", "work", "sends"])
    for node in nodes:
        # The estimate is of one replica.
        index = node.rank // max(estimate["tensor_parallel"], 1) % len(estimate["ranks"])
        rank = estimate["ranks"][index]
        sent = sum(c["bytes"] for c in estimate["crossings"] if c["source_rank"] == index)
        table.add_row(
            str(node.rank),
            str(node.pid),
            _contents(estimate, index),
            str(rank["ops"]),
            f"{rank['parameters']:,}",
            _share_of_work(estimate, index),
            filesize.decimal(sent) if sent else "",
        )
    console.print(table)


def show_plan(console: Console, estimate: Message) -> None:
    ranks = _table(["rank", "runs"], ["ops", "work", "parameters", "their memory", "activations"])
    for index, rank in enumerate(estimate["ranks"]):
        ranks.add_row(
            str(index),
            _contents(estimate, index),
            str(rank["ops"]),
            _share_of_work(estimate, index),
            f"{rank['parameters']:,}",
            filesize.decimal(rank["parameter_bytes"]),
            filesize.decimal(rank["activation_bytes"]),
        )
    console.print(ranks, "")

    cuts = _table(["from", "to", "ranks"], ["bytes each time"])
    for cut in estimate["crossings"]:
        ends = f"{cut['source_rank']} > {cut['target_rank']}"
        cuts.add_row(cut["source"], cut["target"], ends, f"{cut['bytes']:,}")
    if cuts.rows:
        console.print(cuts, "")

    names = {value: name for name, value in SCHEDULES.items()}
    console.print(f"schedule: {names.get(estimate['schedule'], 'as the graph has it')}")
    replicas, width = max(estimate["replicas"], 1), max(estimate["tensor_parallel"], 1)
    if replicas > 1:
        in_all = replicas * width * len(estimate["ranks"])
        console.print(f"replicas: {replicas}, on {in_all} ranks; these figures are the first one's")
        console.print(f"shard_weights: {str(estimate['shard_weights']).lower()}")
    if width > 1:
        console.print(f"tensor_parallel: {width}; each row above stands for so many ranks")
    count = estimate.get("micro_batches", estimate["graph"]["micro_steps"])
    console.print(f"micro-batches: {count}")
    peaks = ", ".join(f"{rank['peak_bytes'] / MEBIBYTE:,.0f}" for rank in estimate["ranks"])
    console.print(f"peak memory of each row, in MiB: {peaks}", soft_wrap=True)
    console.print(f"expected bubble: {estimate['bubble']:.1%}")
    for reason in estimate.get("reasons", ()):
        console.print(reason, markup=False, soft_wrap=True)


def show_serving_plan(console: Console, estimate: Message, mp_degree: int) -> None:
    stages = _table(["ranks", "runs"], ["ops", "weights on each", "all-reduces", "all-gathers"])
    for index, stage in enumerate(estimate["stages"]):
        first, last = index * mp_degree, (index + 1) * mp_degree - 1
        stages.add_row(
            f"{first}-{last}" if last > first else str(first),
            " to ".join(dict.fromkeys([stage["first_module"], stage["last_module"]])),
            str(stage["ops"]),
            filesize.decimal(stage["weight_bytes"]),
            str(stage["all_reduces"]),
            str(stage["all_gathers"]),
        )
    console.print(stages, "")

    if mp_degree > 1:
        # The layers of a stack share a row.
        alike: dict[tuple[str, str], list[int]] = {}
        for weight in estimate["weights"]:
            placement = f"by {weight['kind'].lower()}"
            if weight["kind"] == "REPLICATED":
                placement = ": ".join(filter(None, ["replicated", weight["reason"]]))
            name = re.sub(r"(?<=\.)\d+(?=\.)", "*", weight["name"])
            alike.setdefault((name, placement), []).append(weight["bytes"])
        weights = _table(["weight", "sharded"], ["count", "size"])
        for (name, placement), sizes in alike.items():
            weights.add_row(name, placement, str(len(sizes)), filesize.decimal(sum(sizes)))
        console.print(weights, "")
    console.print(f"KV cache for generate: {'yes' if estimate['has_decoder'] else 'no'}")
    if per_token := estimate["cache_bytes_per_token"]:
        kind = "It is paged" if estimate["is_paged"] else "Each sequence has its own"
        console.print(f"{kind}, and a token takes {filesize.decimal(per_token)} on a rank.")


def show_fetched(console: Console, fetched: Mapping[str, Sequence[Tensor | None]]) -> None:
    """One step's values, by micro-batch."""
    for name, values in fetched.items():
        shown = [_brief(value) for value in values[:_MAX_SHOWN_VALUES]]
        more = ["..."] if len(values) > _MAX_SHOWN_VALUES else []
        console.print(f"{name}: {', '.join(shown + more)}")


def _brief(value: Tensor | None) -> str:
    if value is None:
        return "none"
    if value.numel() == 1:
        return format(value.item(), ".6g" if value.is_floating_point() else "")
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _table(texts: list[str], numbers: list[str]) -> Table:
    columns = [Column(heading, overflow="fold") for heading in texts]
    columns += [Column(heading, justify="right", overflow="fold") for heading in numbers]
    return Table(*columns, box=None, pad_edge=False)


def _contents(estimate: Message, rank: int) -> str:
    """A pipeline's stages by their modules, or else the rank's tasks."""
    tasks = [task for task in without_ends(estimate["graph"])["tasks"] if task["rank"] == rank]
    if any(task["part"] for task in tasks):
        return "\n".join(estimate["ranks"][rank]["modules"])
    return ", ".join(map(task_name, tasks))


def _share_of_work(estimate: Message, rank: int) -> str:
    seconds = [each["busy_seconds"] for each in estimate["ranks"]]
    return f"{seconds[rank] / sum(seconds):.0%}" if any(seconds) else ""
