"""Loads the C++ half."""

from pathlib import Path

# First, because the extension links against the libtorch that this loads.
import torch

__all__ = ["BUILT_FOR_TORCH", "NODE_PROGRAM", "core"]

try:
    BUILT_FOR_TORCH = Path(__file__).with_name("torch_version.txt").read_text().strip()
except FileNotFoundError:
    raise ImportError("this copy of tugline has not been built; run ./dev setup") from None

# libtorch's binary interface changes with each release. What follows "+" only names its CUDA.
if (_installed := torch.__version__.partition("+")[0]) != BUILT_FOR_TORCH:
    raise ImportError(
        f"tugline was built for torch {BUILT_FOR_TORCH} and this is torch {_installed}: install "
        f"torch=={BUILT_FOR_TORCH}, or build tugline again with pip's --no-build-isolation"
    )

from tugline import _core as core

NODE_PROGRAM = str(Path(core.__file__).with_name("tugline-node"))
