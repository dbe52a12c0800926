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
from torch.nn.parallel import DistributedDataParallel

import tugline
from models import GPU_JOBS, JOBS, Job

Step = Callable[[tuple[Tensor, Tensor]], float]
# The kinds that run as two ranks of torch.distributed.
IN_PAIRS = ("peer", "ddp")


def open_pipeline(job: Job, stages: int = 2, **keywords: Any) -> tugline.Pipeline:
    model = job.model()
    return tugline.Pipeline(
        model,
        job.loss_of,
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


def planned_tugline_step(
    job: Job, device: torch.device, pipes: list[tugline.Pipeline], **keywords: Any
) -> Step:
    """With only these keywords, so that the planner chooses the rest."""
    model = job.model().to(device)
    pipes[:] = [tugline.Pipeline(model, job.loss_of, job.optimizer(model.parameters()), **keywords)]
    return pipes[0].step


def layout_of(pipe: tugline.Pipeline) -> str:
    plan = pipe.plan
    assert plan is not None
    names = "stages", "replicas", "tensor_parallel", "shard_weights", "micro_batches"
    return (
        ", ".join(f"{name}={n}" for name in names if (n := getattr(plan, name)) > 1 or n is True)
        or "one rank, uncut"
    )


def default_tugline_step(job: Job, device: torch.device) -> Step:
    """On one device, with no keyword but that."""
    model = job.model().to(device)
    return tugline.Pipeline(model, job.loss_of, job.optimizer(model.parameters()), stages=1).step


def peer_step(job: Job, device: torch.device, schedule: str, cut: int) -> Step:
    rank = dist.get_rank()
    part = (job.sequence()[cut:] if rank else job.sequence()[:cut]).to(device)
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


def data_parallel_step(job: Job, device: torch.device) -> Step:
    """Each rank takes its half of the batch at once."""
    model = DistributedDataParallel(job.model().to(device), gradient_as_bucket_view=True)
    optimizer = job.optimizer(model.parameters())

    def step(batch: tuple[Tensor, Tensor]) -> float:
        x, y = (tensor.chunk(2)[dist.get_rank()].to(device) for tensor in batch)
        optimizer.zero_grad()
        loss = job.loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def plain_step(
    job: Job, device: torch.device, micro_batches: int, threads: int, compiles: bool | str = False
) -> Step:
    """`compiles` may name a mode of torch.compile."""
    torch.set_num_threads(threads)
    model = job.model().to(device)
    optimizer = job.optimizer(model.parameters())

    def eager_loss(x: Tensor, y: Tensor) -> Tensor:
        return job.loss_of(model, (x, y)) / micro_batches

    mode = compiles if isinstance(compiles, str) else None
    loss_of = torch.compile(eager_loss, mode=mode) if compiles else eager_loss

    def step(batch: tuple[Tensor, Tensor]) -> float:
        optimizer.zero_grad()
        losses = []
        for x, y in zip(
            *(tensor.to(device).tensor_split(micro_batches) for tensor in batch), strict=True
        ):
            loss = loss_of(x, y)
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
    is_gpu = device_type == "cuda"
    job, pids = (GPU_JOBS if is_gpu else JOBS)[job_name], [os.getpid()]
    torch.set_num_threads(1)
    device = torch.device(f"cuda:{rank}" if is_gpu else device_type)
    if kind in IN_PAIRS:
        join_peers(device, int(rank), rendezvous)
    pipes: list[tugline.Pipeline] = []
    build: dict[str, Callable[..., Step]] = {
        "tugline": partial(tugline_step, pids=pids),
        "planned tugline": partial(planned_tugline_step, pipes=pipes),
        "default tugline": default_tugline_step,
        "peer": peer_step,
        "ddp": data_parallel_step,
        "plain": plain_step,
    }
    built: dict[str, tuple[Step, Iterator[tuple[Tensor, Tensor]]]] = {}

    for line in sys.stdin:
        request = json.loads(line)
        asked = time.perf_counter()
        if (key := str(request["settings"])) not in built:
            step = build[kind](job, device, **request["settings"])
            built[key] = (
                step,
                itertools.cycle([(x.to(device), y.to(device)) for x, y in job.batches()]),
            )
        step, batches = built[key]
        synchronise(device)
        start = time.perf_counter()
        losses = [step(next(batches)) for _ in range(request["steps"])]
        synchronise(device)
        seconds = (time.perf_counter() - start) / request["steps"]
        if pipes:
            pids[:] = [node.pid for node in pipes[0].nodes]
        peaks = [peak_mebibytes(pid) for pid in pids]
        if is_gpu:
            peaks = [
                torch.cuda.max_memory_allocated() / 2**20,
                torch.cuda.max_memory_reserved() / 2**20,
            ]
        answer = {"seconds": seconds, "loss": losses[-1], "peaks": peaks}
        answer["in_all"] = time.perf_counter() - asked
        print(json.dumps(answer | {"layout": layout_of(pipes[0]) if pipes else ""}), flush=True)
    if kind in IN_PAIRS:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
