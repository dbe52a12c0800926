"""Trains and serves unmodified PyTorch models across processes and hosts, on C++ actors."""

# First, so that the wrong torch is named before any other import can trip over it.
from tugline import _native  # noqa: F401

# isort: split
from tugline._capture.pylayer import static_pylayer
from tugline._checkpoints.recovery import Recovery
from tugline._ctr.predict import Predictor
from tugline._errors import (
    CaptureError,
    CheckpointError,
    ConfigError,
    DataError,
    Error,
    NodeError,
    OpError,
)
from tugline._export.export import export
from tugline._graphs.fleet import FleetExecutor
from tugline._graphs.program import Program, capture, split_program
from tugline._graphs.scope import Scope
from tugline._graphs.task_node import TaskNode
from tugline._nodes.cluster import Cluster
from tugline._pipeline.pipeline import Pipeline
from tugline._serving.config import DistModelConfig
from tugline._serving.dist_model import DistModel
from tugline._serving.tensors import DistModelDataBuf, DistModelDataType, DistModelTensor
from tugline._sparse.embedding import SparseEmbedding
from tugline._sparse.table import SparseTable

__all__ = [
    "CaptureError",
    "CheckpointError",
    "Cluster",
    "ConfigError",
    "DataError",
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
