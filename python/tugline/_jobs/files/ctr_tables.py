"""The tables of a click-through job file, [data] aside."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator
from pydantic_core import PydanticCustomError

from tugline._base.job_tables import Table, Text, shown_as
from tugline._cluster.ranks import MAX_THREADS
from tugline._train.options import MAX_SEED

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_MAX_EPOCHS = 2**20


def _epochs(value: Any) -> Any:
    if value == "auto" or (type(value) is int and 1 <= value <= _MAX_EPOCHS):
        return value
    raise PydanticCustomError("epochs", f'it must be "auto", or from 1 to {_MAX_EPOCHS}')


_Epochs = Annotated[
    int | Literal["auto"],
    PlainValidator(_epochs),
    shown_as(Literal["auto"] | Annotated[int, Field(ge=1, le=_MAX_EPOCHS)]),
]

Normalize = Literal["quantile", "standard", "data_norm"]
DumpField = Literal["logits", "label", "prediction", "pooled", "dense"]


class RowsTable(Table):
    optimizer: Literal["sgd", "adagrad", "adam", "show_click"] = "adagrad"
    lr: _Positive | None = None
    decay: float | None = Field(default=None, gt=0, le=1)
    delete_threshold: _NotNegative | None = None
    delete_after_unseen_days: int | None = Field(default=None, ge=0, le=2**15 - 1)


class ModelTable(Table):
    type: Literal["lr", "dnn", "wide_deep", "deepfm", "dlrm"] = "dnn"
    entry: Text | None = None
    dim: int = Field(default=8, ge=1, le=1024)
    hidden: list[Annotated[int, Field(ge=1, le=2**14)]] = [256, 128]
    pooling: Literal["sum", "mean"] = "sum"
    cvm: bool = True
    normalize: Normalize = "quantile"
    scale_datanorm: _NotNegative | None = None
    sync_stats: bool = False


class TrainTable(Table):
    epochs: _Epochs = 1
    batch_size: int | None = Field(default=None, ge=1, le=2**20)
    workers: int = Field(default=2, ge=1, le=128)
    shards: int = Field(default=2, ge=1, le=128)
    seed: int = Field(default=0, ge=0, le=MAX_SEED)
    lr: _Positive | None = None
    dense_mode: Literal["sync", "async", "k_step"] = "sync"
    k: int = Field(default=8, ge=1, le=2**31 - 1)
    device: Text = "cpu"
    gpu_memory_mb: _Positive | None = Field(default=None, le=2**30)
    processes: bool = False
    memory_mb: _Positive = Field(default=1024, le=2**30)
    shuffle_window: int = Field(default=262144, ge=0, le=2**31 - 1)
    threads: int | None = Field(default=None, ge=1, le=MAX_THREADS)


class DumpTable(Table):
    folder: Text
    fields: list[DumpField] = []
    interval: int = Field(default=1, ge=1)
    parameters: list[Text] = []
