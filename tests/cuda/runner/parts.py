"""The parts of the GPU checks, the most basic first. A bundle has the layout of a checkout."""

import os
from dataclasses import dataclass
from pathlib import Path

# Leaves time to stop a part within eight minutes.
LONGEST_SECONDS = 450


@dataclass(frozen=True)
class Part:
    name: str
    about: str
    seconds: float
    command: list[str]
    # Several programs exit with 0 when all their cases are skipped, so a pass must also print this.
    evidence: str = ""
    is_benchmark: bool = False


def all_parts(root: Path, python: Path, workers: int) -> list[Part]:
    """Their commands are run in `root`."""
    files = sorted(str(path.relative_to(root)) for path in root.glob("tests/python/test_*gpu*.py"))
    # A host's other plugins are slow to import, and their warnings would be errors.
    pytest = [
        *("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", str(python), "-P", "-m", "pytest"),
        *("-p", "xdist", "-p", "timeout", "-p", "no:cacheprovider", "--tb=short", "--durations=5"),
        *("--numprocesses", str(workers if workers > 1 else 0), "--dist", "worksteal", *files),
    ]
    some_passed = r"^=.* \d+ passed"
    sparse, nccl = "build/tests/cuda/sparse_check", "build/tests/cuda/nccl_check"
    return [
        Part("sparse", "the sparse kernels, against plain references", 120, [sparse]),
        Part("nccl", "NCCL over device memory", 300, [nccl]),
        Part(
            "tensors",
            "NCCL over torch's tensors",
            180,
            ["build/tests/cpp/tugline_tests", "--gtest_filter=OnGpus.*"],
            r"^\[ +OK \]",
        ),
        Part(
            "simulated",
            "the Python tests that need no real GPU",
            LONGEST_SECONDS,
            [*pytest, "-m", "not cuda"],
            some_passed,
        ),
        Part(
            "models",
            "the Python tests on real GPUs",
            LONGEST_SECONDS,
            # A GPU is seldom at hand, so it gets every case.
            [*pytest, "--long", "-m", "cuda"],
            some_passed,
        ),
        Part(
            "bench-sparse", "times the sparse kernels", 120, [sparse, "--bench"], is_benchmark=True
        ),
        Part("bench-nccl", "times an all-reduce", 180, [nccl, "--bench"], " us$", True),
        Part(
            "bench-models",
            "times models beside PyTorch",
            LONGEST_SECONDS,
            [str(python), "benchmarks/gpu.py"],
            is_benchmark=True,
        ),
    ]


def default_workers() -> int:
    """Each worker starts nodes, and all of them share the GPU."""
    return min(6, max(1, len(os.sched_getaffinity(0)) // 2))
