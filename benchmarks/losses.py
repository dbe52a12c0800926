"""Times losses that are no plain mean over rows, and models that cannot be cut, in turns."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import tugline
from contest import SECONDS_PER_TURN, TUNED_FOR_PYTORCH, WARM_UP_STEPS, cpu_name
from models import JOBS

LossFn = Callable[[Any, Any], Any]
Step = Callable[[], object]
# The job, its model and batch, its loss, and the loss of another pipeline if that is the peer.
Contest = tuple[str, Callable[[], nn.Module], Any, LossFn, LossFn | None]


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    config = LlamaConfig.from_dict({"vocab_size": 4096, "num_attention_heads": 4, **sizes})
    return LlamaForCausalLM(config)


def padded_text(rows: int = 16, length: int = 64) -> dict[str, Tensor]:
    ids = torch.randint(4096, (rows, length))
    mask = torch.arange(length) < torch.randint(4, length + 1, (rows, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def summed(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    loss = model(**batch, num_items_in_batch=1).loss
    return {"loss_sum": loss, "count": (batch["labels"][:, 1:] != -100).sum()}


def normed_mlp() -> nn.Module:
    blocks = [(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def graph_loss(model: nn.Sequential, graph: dict[str, Tensor]) -> Tensor:
    states, (source, target) = graph["nodes"], graph["edges"]
    for layer in model[:4]:
        states = layer(states.index_add(0, target, states[source]) / 4)
    return states.square().mean()


def contrastive(model: nn.Sequential, batch: tuple[Tensor, Tensor]) -> Tensor:
    first, second = (F.normalize(model[:-1](ids).mean(1)) for ids in batch)
    return F.cross_entropy(first @ second.T / 0.07, torch.arange(len(first)))


def contests() -> Iterator[Contest]:
    mlp, resnet, gpt = JOBS["mlp"], JOBS["resnet18"], JOBS["gpt-mini"]
    graph = {"nodes": torch.randn(2000, 256), "edges": torch.randint(2000, (2, 8000))}
    yield "padded text with .loss", llama, padded_text(), lambda m, b: m(**b).loss, summed
    yield "contrastive", gpt.model, gpt.make_batch(), contrastive, None
    yield "resnet18", resnet.model, resnet.make_batch(), resnet.loss_of, None
    yield "mlp with BatchNorm", normed_mlp, mlp.make_batch(), mlp.loss_of, None
    yield "one graph", mlp.model, graph, graph_loss, None


def plain_step(model: nn.Module, loss_fn: LossFn, batch: Any) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def seconds_of(step: Step, count: int) -> float:
    # The other contender's threads spin for a while before they sleep.
    time.sleep(0.05)
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def measure(contest: Contest, rounds: int) -> list[str]:
    name, build, batch, loss_fn, peers_loss = contest
    with ExitStack() as stack:

        def pipeline(loss: LossFn) -> tugline.Pipeline:
            model = build()
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
            return stack.enter_context(tugline.Pipeline(model, loss, optimizer))

        pipe, other = pipeline(loss_fn), peers_loss and pipeline(peers_loss)
        peer = (lambda: other.step(batch)) if other else plain_step(build(), loss_fn, batch)
        steps = [peer, lambda: pipe.step(batch)]
        for step in steps:
            seconds_of(step, WARM_UP_STEPS)
        count = max(1, round(SECONDS_PER_TURN / seconds_of(peer, 1)))
        turns = [[seconds_of(step, count) for step in steps] for _ in range(rounds)]
    ratios, plan = sorted(theirs / ours for theirs, ours in turns), pipe.plan
    assert plan is not None
    return [
        *(name, "loss_sum and count" if other else "the plain script"),
        *(str(len(plan.memory_mb)), str(plan.micro_batches)),
        f"{statistics.median(ours for _, ours in turns) * 1e3:.1f}",
        *(f"{statistics.median(ratios):.2f}", f"{ratios[0]:.2f}-{ratios[-1]:.2f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    if not TUNED_FOR_PYTORCH.items() <= os.environ.items():
        # malloc reads its settings only when a process starts.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | TUNED_FOR_PYTORCH)
    torch.manual_seed(0)
    table = Table(
        *("job", "peer", "ranks", "micro-batches", "ms a step", "speed", "range"),
        title=f"{cpu_name()}, torch {torch.__version__}",
        caption=f"Medians of {rounds} rounds, with default keywords.",
    )
    for contest in contests():
        table.add_row(*measure(contest, rounds))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
