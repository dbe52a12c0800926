"""Keeps a forked child from waiting for torch's threads, which exist only in its parent."""

import ctypes
import os
from pathlib import Path

import torch

_OMP_PAUSE_SOFT = 1


def prepare_torch_for_forks() -> None:
    # Look the function up through libtorch, because other packages bring their own OpenMP.
    libtorch = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    if pause := getattr(libtorch, "omp_pause_resource_all", None):
        # GNU OpenMP keeps a pool for each thread that has run a parallel kernel, and a child would
        # wait for it for ever. The forking thread gives it up, and its next kernel starts another.
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
    os.register_at_fork(after_in_child=_skip_wait_for_autograd)


def _skip_wait_for_autograd() -> None:
    """At exit, autograd would otherwise wait 10 s for the thread of each GPU."""
    os.environ.setdefault("TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT", "0")
