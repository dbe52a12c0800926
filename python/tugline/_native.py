"""Loads the C++ half."""

import os
import sys
from pathlib import Path

# First, because the extension links against the libtorch that this loads.
import torch

__all__ = ["BUILT_FOR_TORCH", "NODE_PROGRAM", "core", "loaded_op_libraries"]

try:
    BUILT_FOR_TORCH = Path(__file__).with_name("torch_version.txt").read_text().strip()
except FileNotFoundError:
    raise ImportError("this copy of tugline has not been built; run ./dev setup") from None

# libtorch's binary interface changes with each release. What follows "+" only names its CUDA.
if (_installed := torch.__version__.partition("+")[0]) != BUILT_FOR_TORCH:
    _is_command = bool(sys.argv) and Path(sys.argv[0]).name == "tugline"
    # The command would otherwise show a traceback.
    raise (SystemExit if _is_command else ImportError)(
        f"tugline was built for torch {BUILT_FOR_TORCH} and this is torch {_installed}: install "
        f"torch=={BUILT_FOR_TORCH}, or build tugline again with pip's --no-build-isolation"
    )

from tugline import _core as core

NODE_PROGRAM = str(Path(core.__file__).with_name("tugline-node"))


def loaded_op_libraries() -> list[bytes]:
    """The files of this process's custom operators, which a node may have to load too."""
    return [os.fsencode(path) for path in sorted(torch.ops.loaded_libraries)]
