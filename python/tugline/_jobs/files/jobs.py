"""Reads and checks a job file."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, WithJsonSchema

from tugline._base.errors import ConfigError, suggestion
from tugline._base.job_tables import Table, Text, shown_as
from tugline._cluster.cluster import Cluster
from tugline._cluster.ranks import MAX_STAGES, MAX_THREADS
from tugline._data.data_table import DataTable
from tugline._jobs.files.ctr_tables import DumpTable, ModelTable, RowsTable, TrainTable
from tugline._jobs.files.toml import read_toml
from tugline._train.options import MAX_SEED, PRECISIONS, SCHEDULES

_MAX_INT32 = 2**31 - 1

Count = Annotated[int, Field(ge=1, le=_MAX_INT32)]
Index = Annotated[int, Field(ge=0, le=_MAX_INT32)]

_AnyCount = Annotated[Any, shown_as(Count)]
_AnyText = Annotated[Any, shown_as(str)]
_AnyFlag = Annotated[Any, shown_as(bool)]
_AnyAmount = Annotated[Any, shown_as(Annotated[float, Field(ge=0)])]
_AnySplit = Annotated[Any, shown_as(Literal["auto"] | list[str])]
_AnyPrecision = Annotated[Any, WithJsonSchema({"enum": list(PRECISIONS)})]
_AnyNumerics = Annotated[Any, shown_as(Literal["fast", "exact"])]
_AnyTask = Annotated[Any, shown_as(str | int)]


class ClusterTable(Table):
    # `Cluster` has their defaults and checks their values.
    listen: _AnyText = None
    join_timeout: _AnyAmount = None
    tls: _AnyFlag = None


class CheckpointTable(Table):
    dir: Text
    # In steps.
    every: Count = 50
    keep: Count = 2
    restarts: Index = 3
    accept_changes: bool = False
    # The seconds from SIGTERM to SIGKILL. Nodes survive SIGTERM for two minutes at most.
    grace: Annotated[float, Field(gt=0, le=120)] = 30


class PipelineJob(Table):
    kind: Literal["pipeline"]
    entry: Text
    steps: int | None = Field(default=None, ge=1)
    output: Text | None = None
    args: dict[str, Any] = {}

    # The keywords of `Pipeline`, which has their defaults and checks their values.
    ranks: _AnyCount = None
    stages: _AnyCount = None
    micro_batches: Annotated[Any, shown_as(Literal["auto"] | Count)] = None
    split: _AnySplit = None
    schedule: Annotated[Any, WithJsonSchema({"enum": list(SCHEDULES)})] = None
    numerics: _AnyNumerics = None
    precision: _AnyPrecision = None
    replicas: _AnyCount = None
    tensor_parallel: _AnyCount = None
    shard_weights: _AnyFlag = None
    memory_mb: _AnyAmount = None
    clip_grad_norm: _AnyAmount = None
    recompute: _AnyFlag = None
    seed: Annotated[Any, shown_as(Annotated[int, Field(ge=0)])] = None
    threads: _AnyCount = None
    device: _AnyText = None
    weights: _AnyText = None
    cluster: ClusterTable | None = None
    checkpoint: CheckpointTable | None = None
    timeout: _AnyAmount = None


class TaskTable(Table):
    id: Index | None = None
    name: Text | None = None
    rank: Index = 0
    type: str = "Compute"
    program: Text | None = None
    role: Literal["lr", "forward", "backward", "optimize"] | None = None
    condition: Text | None = None
    run_per_steps: Count = 1
    run_at_offset: Index = 0
    reply_up_per_steps: Count = 1
    send_down_per_steps: Count = 1
    priority: int = Field(default=0, ge=-_MAX_INT32, le=_MAX_INT32)
    group_size: Count = 1


class EdgeTable(Table):
    # A task's name or id.
    source: _AnyTask = Field(alias="from")
    target: _AnyTask = Field(alias="to")
    buffer: int = Field(default=2, ge=-1, le=_MAX_INT32)
    depend: str = "normal"


class PipelineTable(Table):
    split: _AnySplit = None
    numerics: _AnyNumerics = None
    precision: _AnyPrecision = None
    clip_grad_norm: _AnyAmount = None
    recompute: _AnyFlag = None
    memory_mb: _AnyAmount = None
    weights: _AnyText = None
    output: Text | None = None


class GraphJob(Table):
    kind: Literal["graph"]
    entry: Text | None = None
    folder: Text = "."
    steps: int | None = Field(default=None, ge=1)
    ranks: int | None = Field(default=None, ge=1, le=MAX_STAGES)
    micro_batches: Count
    seed: int | None = Field(default=None, ge=0, le=MAX_SEED)
    threads: int | None = Field(default=None, ge=1, le=MAX_THREADS)
    timeout: float | None = Field(default=None, gt=0)
    device: Text = "cpu"
    fetch: list[Text] = []
    pipeline: PipelineTable | None = None
    checkpoint: CheckpointTable | None = None
    cluster: ClusterTable | None = None
    args: dict[str, Any] = {}
    task: list[TaskTable] = Field(min_length=1)
    edge: list[EdgeTable] = []


class CtrJob(Table):
    kind: Literal["ctr"]
    output: Text | None = None
    init_from: Text | None = None
    timeout: float = Field(default=30.0, gt=0)
    data: DataTable
    table: RowsTable = RowsTable()
    model: ModelTable = ModelTable()
    train: TrainTable = TrainTable()
    dump: DumpTable | None = None
    checkpoint: CheckpointTable | None = None
    cluster: ClusterTable | None = None
    args: dict[str, Any] = {}


Job = PipelineJob | GraphJob
AnyJob = Job | CtrJob

_KINDS: dict[str, type[AnyJob]] = {"pipeline": PipelineJob, "graph": GraphJob, "ctr": CtrJob}
_ARRAYS: dict[str, type[Table]] = {"task": TaskTable, "edge": EdgeTable}
_CTR_TABLES: dict[str, type[BaseModel]] = {
    "data": DataTable,
    "table": RowsTable,
    "model": ModelTable,
    "train": TrainTable,
    "dump": DumpTable,
}
_TABLES: dict[str, type[BaseModel]] = {
    **_CTR_TABLES,
    "pipeline": PipelineTable,
    "cluster": ClusterTable,
    "checkpoint": CheckpointTable,
}


def read_job(path: Path) -> AnyJob:
    table = read_toml(path)
    schema = _schema_of(table)
    try:
        job = schema.model_validate(table)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the better message.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise ConfigError(_describe(first, schema, table)) from None
    cluster_of(job)
    if isinstance(job, GraphJob) and job.checkpoint is not None and job.pipeline is None:
        raise ConfigError("[checkpoint] is only for a graph that has a [pipeline] table")
    return job


def cluster_of(job: AnyJob) -> Cluster | None:
    try:
        return (
            None if job.cluster is None else Cluster(**job.cluster.model_dump(exclude_unset=True))
        )
    except ConfigError as error:
        raise ConfigError(f"[cluster]: {error}") from None


def place_of(array: str, index: int, name: object = None) -> str:
    """Names one of the [[task]] or [[edge]] tables for an error message."""
    return f"[[{array}]] number {index + 1}" + (f" ({name!r})" if isinstance(name, str) else "")


def _schema_of(table: dict[str, Any]) -> type[AnyJob]:
    kinds = " or ".join(f'"{kind}"' for kind in _KINDS)
    if "kind" not in table:
        for key in table:
            if hint := suggestion(key, ["kind"]):
                raise ConfigError(f"unknown key {key!r}{hint}")
        raise ConfigError(f"the key 'kind' is missing; put kind = {kinds} above the first [table]")
    kind = table["kind"]
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ConfigError(f"kind = {kind!r}: it must be {kinds}{suggestion(str(kind), _KINDS)}")
    return _KINDS[kind]


def _keys_of(schema: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in schema.model_fields.items()]


def _ctr_tables_with(key: str) -> str:
    return " or ".join(f"[{name}]" for name, t in _CTR_TABLES.items() if key in _keys_of(t))


def _describe(problem: Any, job_schema: type[AnyJob], table: dict[str, Any]) -> str:
    path = problem["loc"]
    schema: type[BaseModel] = job_schema
    place = ""
    if path[0] in _ARRAYS and problem["type"] in ("list_type", "model_type"):
        return f"each {path[0]} must be a table of its own, under the heading [[{path[0]}]]"
    if problem["type"] == "conflict":
        return f"[{path[0]}]: {problem['msg']}"
    if path[0] in _TABLES and len(path) > 1:
        schema, place, table, path = _TABLES[path[0]], f"[{path[0]}]: ", table[path[0]], path[1:]
    elif path[0] in _ARRAYS and len(path) > 2:
        schema, table = _ARRAYS[path[0]], table[path[0]][path[1]]
        place, path = place_of(path[0], path[1], table.get("name")) + ": ", path[2:]

    key = str(path[0])
    if problem["type"] == "extra_forbidden":
        keys = _keys_of(schema)
        hint = suggestion(key, keys) or "; the keys are " + ", ".join(keys)
        if job_schema is GraphJob and key in ("replicas", "tensor_parallel", "shard_weights"):
            hint = f'; a graph names its own ranks, so only kind = "pipeline" can have {key}'
        elif place and key in _keys_of(job_schema):
            hint = "; it belongs above the first [table]"
        elif job_schema is GraphJob and not place and key in _keys_of(PipelineTable):
            hint = "; it belongs in [pipeline]"
        elif key in _keys_of(CheckpointTable) and not _ctr_tables_with(key):
            hint = "; it belongs in [checkpoint]"
        elif key in _keys_of(ClusterTable):
            hint = "; it belongs in [cluster]"
        elif job_schema is CtrJob and (homes := _ctr_tables_with(key)):
            hint = f"; it belongs in {homes}"
        return f"{place}unknown key {key!r}{hint}"
    if problem["type"] == "missing":
        if key == "task":
            return "there is no [[task]] table"
        if key == "data":
            return "there is no [data] table"
        hint = "" if place else "; it belongs above the first [table]"
        return f"{place}the key {key!r} is missing{hint}"
    reason = "it must be a table" if problem["type"] == "model_type" else problem["msg"].lower()
    return f"{place}{key} = {table[key]!r:.200}: {reason}"
