"""Pipeline-parallel training of unmodified PyTorch models, on C++ actors."""

from tugline._cluster import Cluster
from tugline._ctr_predict import Predictor
from tugline._dist_model import DistModel
from tugline._dist_model_config import DistModelConfig
from tugline._errors import (
    CaptureError,
    CheckpointError,
    ConfigError,
    DataError,
    Error,
    NodeError,
    OpError,
)
from tugline._export import export
from tugline._fleet import FleetExecutor
from tugline._pipeline import Pipeline
from tugline._program import Program, capture, split_program
from tugline._pylayer import static_pylayer
from tugline._recovery import Recovery
from tugline._scope import Scope
from tugline._served_tensors import DistModelDataBuf, DistModelDataType, DistModelTensor
from tugline._sparse_embedding import SparseEmbedding
from tugline._sparse_table import SparseTable
from tugline._task_node import TaskNode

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
