"""Trains and serves unmodified PyTorch models across processes and hosts, on C++ actors."""

# First, so that the wrong torch is named before any other import can trip over it.
from tugline._base import native as _native  # noqa: F401

# isort: split
from tugline._base.errors import (
    CaptureError,
    CheckpointError,
    ConfigError,
    DataError,
    Error,
    NodeError,
    OpError,
)
from tugline._capture.pylayer import static_pylayer
from tugline._cluster.cluster import Cluster
from tugline._ctr.predict import Predictor
from tugline._graphs.fleet import FleetExecutor
from tugline._graphs.program import Program, capture, split_program
from tugline._graphs.scope import Scope
from tugline._graphs.task_node import TaskNode
from tugline._serve.config import DistModelConfig
from tugline._serve.dist_model import DistModel
from tugline._serve.export.export import export
from tugline._serve.tensors import DistModelDataBuf, DistModelDataType, DistModelTensor
from tugline._sparse.embedding import SparseEmbedding
from tugline._sparse.table import SparseTable
from tugline._train.loading.loader import DataLoader
from tugline._train.pipeline import Pipeline
from tugline._train.recovery import Recovery

__all__ = [
    "CaptureError",
    "CheckpointError",
    "Cluster",
    "ConfigError",
    "DataError",
    "DataLoader",
    "DistModel",
    "DistModelConfig",
    "DistModelDataBuf",
    "DistModelDataType",
    "DistModelTensor",
    "Error",
    "FleetExecutor",
    "NodeError",
    "OpError",
    "Pipeline",
    "Predictor",
    "Program",
    "Recovery",
    "Scope",
    "SparseEmbedding",
    "SparseTable",
    "TaskNode",
    "capture",
    "export",
    "split_program",
    "static_pylayer",
]
