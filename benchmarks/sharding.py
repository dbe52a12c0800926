"""Trains a 106M Llama on two ranks from the meta device, beside FSDP2 over Gloo."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM

import tugline
from contest import TUNED_FOR_PYTORCH, cpu_name

RANKS = 2
ROWS, LENGTH = 8, 128
WARM_UP_STEPS = 3
CONFIG = LlamaConfig.from_dict(
    {
        "vocab_size": 32000,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_hidden_layers": 8,
        "num_attention_heads": 12,
        "use_cache": False,
    }
)
# With these, malloc gives every large buffer back as soon as it is freed.
RETURNING_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**16), "GLOO_SOCKET_IFNAME": "lo"}
LEANEST, FASTEST = "FSDP2, leanest", "FSDP2, fastest"
PEERS: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    LEANEST: ({"reshards": True, "fused": False}, RETURNING_MALLOC),
    FASTEST: ({"reshards": False, "fused": True}, TUNED_FOR_PYTORCH),
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "budget": {"ranks": RANKS, "memory_mb": 900},
    "stages": {"stages": RANKS},
    "replicas": {"stages": 1, "replicas": RANKS, "shard_weights": True},
    "tensors": {"tensor_parallel": RANKS},
}

Step = Callable[[Tensor], float]


def mebibytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def loss_fn(model: nn.Module, ids: Tensor) -> Tensor:
    loss: Tensor = model(ids, labels=ids).loss
    return loss


def empty_model() -> LlamaForCausalLM:
    with torch.device("meta"):
        return LlamaForCausalLM(CONFIG)


def fsdp_step(folder: Path, rank: int, place: str, reshards: bool, fused: bool) -> Step:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{place}", rank=rank, world_size=RANKS)
    model = empty_model()
    for unit in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
        fully_shard(unit, reshard_after_forward=reshards)
    assert isinstance(model, FSDPModule)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(CONFIG)
    for name, parameter in model.named_parameters():
        assert isinstance(parameter, DTensor)
        own = parameter.to_local().detach()
        # Each tensor has a mapping of its own, so that the file's pages do not add up.
        with safe_open(folder / "model.safetensors", "pt") as file:
            own.copy_(file.get_slice(name)[rank * len(own) : (rank + 1) * len(own)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)

    def step(batch: Tensor) -> float:
        optimizer.zero_grad()
        loss = loss_fn(model, batch.chunk(RANKS)[rank])
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.item()

    return step


def serve(folder: Path, rank: int, place: str, settings: dict[str, Any]) -> None:
    """Answers each line of input, a number of steps, with their time, loss and peak memory."""
    # The optimiser's first call imports torch's compiler, on either side.
    torch.optim.AdamW([torch.zeros(1)])
    idle = {os.getpid(): mebibytes(os.getpid(), "VmRSS")}
    batch = torch.randint(CONFIG.vocab_size, (ROWS, LENGTH), generator=torch.manual_seed(0))
    with ExitStack() as stack:
        pipe = None
        if "reshards" in settings:
            step = fsdp_step(folder, rank, place, **settings)
        else:
            model = empty_model()
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
            pipe = tugline.Pipeline(model, loss_fn, optimizer, weights=folder, **settings)
            step = stack.enter_context(pipe).step
            idle = {node.pid: mebibytes(node.pid, "VmRSS") for node in pipe.nodes} | idle
        for line in sys.stdin:
            start = time.perf_counter()
            losses = [step(batch) for _ in range(int(line))]
            answer: dict[str, Any] = {"seconds": (time.perf_counter() - start) / len(losses)}
            pids = [node.pid for node in pipe.nodes] if pipe else [*idle]
            # A node that the planner has started since counts from nothing.
            answer["peaks"] = [mebibytes(pid, "VmHWM") - idle.get(pid, 0) for pid in pids]
            if pipe and (plan := pipe.plan):
                answer |= {"predicted": plan.memory_mb, "plan": str(plan).splitlines()[:2]}
            print(json.dumps(answer | {"loss": losses[-1]}), flush=True)


class Trainer:
    """One way to train. Its processes are idle between its turns."""

    def __init__(self, processes: list[subprocess.Popen[str]]) -> None:
        self._processes = processes
        self.loss = self._ask(WARM_UP_STEPS)["loss"]
        self.turns: list[dict[str, Any]] = []

    def take_turn(self, peer: "Trainer") -> None:
        theirs, ours = peer._ask(1), self._ask(1)
        peer.turns.append(theirs | {"speed": 1.0})
        self.turns.append(ours | {"speed": theirs["seconds"] / ours["seconds"]})

    def _ask(self, steps: int) -> dict[str, Any]:
        for process in self._processes:
            print(steps, file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in self._processes if process.stdout]
        if not all(lines):
            sys.exit("a contender has died; its error is above")
        answers: list[dict[str, Any]] = [json.loads(line) for line in lines]
        return answers[0] | {
            "seconds": max(answer["seconds"] for answer in answers),
            "loss": statistics.mean(answer["loss"] for answer in answers),
            "peaks": [peak for answer in answers for peak in answer["peaks"]],
        }


@contextmanager
def start(
    folder: Path, settings: dict[str, Any], variables: dict[str, str], count: int
) -> Iterator[Trainer]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        processes = []
        for rank in range(count):
            task = json.dumps([str(folder), rank, f"{scratch}/rendezvous", settings])
            process = subprocess.Popen(
                [sys.executable, __file__, "--serve", task],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | variables,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield Trainer(processes)


def report(trainers: dict[str, Trainer]) -> None:
    def listed(sizes: list[float]) -> str:
        return " ".join(f"{size:,.0f}" for size in sizes)

    print(f"{cpu_name()}; peaks in MiB above each process's imports")
    print(f"{'':<46} {'peaks':>12} {'predicted':>12} {'memory':>7} {'s/step':>7} {'speed':>6}")
    leanest = max(trainers[LEANEST].turns[-1]["peaks"])
    for name, trainer in trainers.items():
        last = trainer.turns[-1]
        speed = statistics.median(turn["speed"] for turn in trainer.turns)
        seconds = statistics.median(turn["seconds"] for turn in trainer.turns)
        print(
            f"{name:<46} {listed(last['peaks']):>12} {listed(last.get('predicted', [])):>12} "
            f"{max(last['peaks']) / leanest:>7.2f} {seconds:>7.2f} {speed:>6.2f}"
        )
        if "plan" in last:
            print("   ", "; ".join(last["plan"]))
    losses = [trainer.loss for trainer in trainers.values()]
    if max(losses) - min(losses) > 1e-3 * min(losses):
        sys.exit(f"the contenders do not train alike; their losses are {losses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        folder, *rest = arguments.serve
        return serve(Path(folder), *rest)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        LlamaForCausalLM(CONFIG).save_pretrained(folder)
        fastest = stack.enter_context(start(folder, *PEERS[FASTEST], RANKS))
        trainers = {FASTEST: fastest}
        others = {LEANEST: (*PEERS[LEANEST], RANKS)}
        for settings in map(LAYOUTS.__getitem__, arguments.layouts):
            others[", ".join(f"{key}={value}" for key, value in settings.items())] = settings, {}, 1
        # All at once would take 20 GB, so each takes turns with the fastest peer alone.
        for name, how in others.items():
            with start(folder, *how) as trainer:
                for _ in range(arguments.rounds):
                    trainer.take_turn(fastest)
            trainers[name] = trainer
        report(trainers)


if __name__ == "__main__":
    main()
