"""Prints the CPU time of a step in one process and thread, for each precision."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tugline
from models import JOBS, Job

# With these, torch and tugline use the kernels of a CPU that has no 16-bit instructions.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# The model's dtype, and the pipeline's `precision`.
WAYS: dict[str, tuple[torch.dtype, Any]] = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "float32, mixed": (torch.float32, "bfloat16"),
    "bfloat16, mixed": (torch.bfloat16, "bfloat16"),
}
Step = Callable[[], object]


def batch_in(job: Job, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x, y = (each.to(dtype) if each.is_floating_point() else each for each in job.batches()[0])
    return x, y


def our_step(job: Job, way: str, micro_batches: int, stack: ExitStack) -> Step:
    dtype, precision = WAYS[way]
    model = job.model().to(dtype)
    optimizer = job.optimizer(model.parameters())
    if "eps" in optimizer.defaults:
        # Adam's default is 0 in float16.
        optimizer.param_groups[0]["eps"] = 1e-4
    pipe = tugline.Pipeline(
        model,
        job.loss_of,
        optimizer,
        stages=1,
        micro_batches=micro_batches,
        threads=1,
        precision=precision,
    )
    return partial(stack.enter_context(pipe).step, batch_in(job, dtype))


def eager_step(job: Job) -> Step:
    model, batch = job.model().bfloat16(), batch_in(job, torch.bfloat16)
    optimizer = job.optimizer(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        job.loss_of(model, batch).backward()
        optimizer.step()

    return step


def least_seconds(step: Step, budget: float) -> float:
    step()
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["mlp", "gpt-mini", "resnet18", "distilgpt2"])
    parser.add_argument("--avx2", action="store_true", help="use the kernels of an older CPU")
    parser.add_argument("--micro-batches", type=int, help="by default, the job's own number")
    parser.add_argument("--eager", action="store_true", help="also time PyTorch in bfloat16")
    parser.add_argument("--seconds", type=float, default=2, help="the CPU time for each figure")
    options = parser.parse_args()
    if options.avx2 and not AVX2.items() <= os.environ.items():
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | AVX2))
    torch.set_num_threads(1)
    print(f"{torch.backends.cpu.get_cpu_capability()}: ms a step (speed beside float32)")
    for name in options.jobs:
        job, seconds = JOBS[name], {}
        for way in WAYS:
            with ExitStack() as stack:
                step = our_step(job, way, options.micro_batches or job.micro_batches, stack)
                seconds[way] = least_seconds(step, options.seconds)
            del step
        if options.eager:
            seconds["eager bfloat16"] = least_seconds(eager_step(job), options.seconds)
        figures = (
            f"{way} {1e3 * s:.1f} ({seconds['float32'] / s:.2f})" for way, s in seconds.items()
        )
        print(f"{name:<11}", " | ".join(figures), flush=True)


if __name__ == "__main__":
    main()
