"""One process of one contender. A benchmark starts it and asks, a line of JSON at a time."""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining

import tugline
from models import JOBS, Job

Step = Callable[[tuple[Tensor, Tensor]], float]


def open_pipeline(job: Job, stages: int = 2, **keywords: Any) -> tugline.Pipeline:
    model = job.model()
    return tugline.Pipeline(
        model,
        lambda model, piece: job.loss(model(piece[0]), piece[1]),
        job.optimizer(model.parameters()),
        stages=stages,
        threads=1,
        micro_batches=job.micro_batches,
        **keywords,
    )


def tugline_step(job: Job, device: torch.device, pids: list[int], **keywords: Any) -> Step:
    pipe = open_pipeline(job, device=device.type, **keywords)
    pids[:] = [node.pid for node in pipe.nodes]
    return pipe.step


def peer_step(job: Job, device: torch.device, schedule: str, cut: int) -> Step:
    rank = dist.get_rank()
    part = (job.model()[cut:] if rank else job.model()[:cut]).to(device)
    optimizer = job.optimizer(part.parameters())
    stage = pipelining.PipelineStage(part, rank, 2, device)
    runner = getattr(pipelining, f"Schedule{schedule}")(stage, job.micro_batches, job.loss)

    def step(batch: tuple[Tensor, Tensor]) -> float:
        optimizer.zero_grad()
        losses: list[Tensor] = []
        if rank == 0:
            runner.step(batch[0].to(device))
        else:
            runner.step(target=batch[1].to(device), losses=losses, return_outputs=False)
        optimizer.step()
        return torch.stack(losses).mean().item() if losses else 0.0

    return step


def plain_step(job: Job, device: torch.device, pieces: int, threads: int) -> Step:
    torch.set_num_threads(threads)
    model = job.model().to(device)
    optimizer = job.optimizer(model.parameters())

    def step(batch: tuple[Tensor, Tensor]) -> float:
        optimizer.zero_grad()
        losses = []
        for x, y in zip(*(tensor.to(device).tensor_split(pieces) for tensor in batch), strict=True):
            loss = job.loss(model(x), y) / pieces
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        # One read a step, since each makes the host wait for a GPU.
        return torch.stack(losses).sum().item()

    return step


def peak_mebibytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def join_peers(device: torch.device, rank: int, rendezvous: str) -> None:
    url = f"file://{rendezvous}"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", url, rank=rank, world_size=2, device_id=device)
    else:
        # Keeps Gloo's threads from preempting the one that computes.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        dist.init_process_group("gloo", url, rank=rank, world_size=2)


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    if dist.is_initialized():
        dist.barrier()


def main(job_name: str, kind: str, device_type: str, rank: str, rendezvous: str) -> None:
    job, pids = JOBS[job_name], [os.getpid()]
    torch.set_num_threads(1)
    device = torch.device(f"cuda:{rank}" if device_type == "cuda" else device_type)
    if kind == "peer":
        join_peers(device, int(rank), rendezvous)
    build: dict[str, Callable[..., Step]] = {
        "tugline": partial(tugline_step, pids=pids),
        "peer": peer_step,
        "plain": plain_step,
    }
    built: dict[str, tuple[Step, Iterator[tuple[Tensor, Tensor]]]] = {}

    for line in sys.stdin:
        request = json.loads(line)
        if (key := str(request["settings"])) not in built:
            step = build[kind](job, device, **request["settings"])
            built[key] = step, itertools.cycle(job.batches())
        step, batches = built[key]
        synchronise(device)
        start = time.perf_counter()
        losses = [step(next(batches)) for _ in range(request["steps"])]
        synchronise(device)
        seconds = (time.perf_counter() - start) / request["steps"]
        peaks = [peak_mebibytes(pid) for pid in pids]
        print(json.dumps({"seconds": seconds, "loss": losses[-1], "peaks": peaks}), flush=True)
    if kind == "peer":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
