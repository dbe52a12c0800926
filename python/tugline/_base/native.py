"""Loads the C++ half."""

import os
import sys
from pathlib import Path

# First, because the extension links against the libtorch that this loads.
import torch

__all__ = ["BUILT_FOR_TORCH", "NODE_PROGRAM", "core"]

try:
    BUILT_FOR_TORCH = (Path(__file__).parents[1] / "torch_version.txt").read_text().strip()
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


def _show_nodes_the_way_to_torch() -> None:
    """A wheel's node looks for torch beside tugline, and pip's --target or --user parts the two."""
    package, libraries = Path(NODE_PROGRAM).parent, Path(torch.__file__).with_name("lib")
    is_wheel = (package / "libtugline_runtime.so").exists()
    if not is_wheel or (package.with_name("torch") / "lib").exists():
        return
    folders = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys([str(libraries), *folders]))


_show_nodes_the_way_to_torch()
