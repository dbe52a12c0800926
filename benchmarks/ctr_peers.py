"""The click-through job as people write it in PyTorch, with its data already in memory."""

import sys
import time
from typing import Any

import numpy as np
import torch
import torch.multiprocessing as multiprocessing
import torch.nn.functional as F
from torch import Tensor, nn

SLOTS, DIM, KEYS, BATCH, HIDDEN = 26, 8, 10_000_000, 512, (256, 128)
ZIPF_EXPONENT = 1.05
ROW_LR, DENSE_LR = 0.05, 1e-3
WARM_UP_STEPS = 20

Data = tuple[Tensor, Tensor]


def generate(examples: int) -> Data:
    """Keys from 1, of which each slot has its share, and labels that depend on them."""
    random = np.random.default_rng(0)
    per_slot = KEYS // SLOTS
    mass = np.cumsum(np.arange(1, per_slot + 1) ** -ZIPF_EXPONENT)
    ranks = np.searchsorted(mass, random.random((examples, SLOTS)) * mass[-1])
    keys = 1 + random.permutation(per_slot)[ranks] + per_slot * np.arange(SLOTS)
    logits = random.normal(0, 0.5, KEYS + 1)[keys].sum(1) - 1
    labels = random.random(examples) < 1 / (1 + np.exp(-logits))
    return torch.from_numpy(keys), torch.from_numpy(labels).float()


def mlp() -> nn.Module:
    first, second = HIDDEN
    return nn.Sequential(
        *(nn.Linear(SLOTS * DIM, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()),
        nn.Linear(second, 1),
    )


def examples_a_second(step: Any, data: Data) -> float:
    batches = list(zip(*(part.split(BATCH) for part in data), strict=True))
    for batch in batches[:WARM_UP_STEPS]:
        step(*batch)
    start = time.perf_counter()
    for batch in batches[WARM_UP_STEPS:]:
        step(*batch)
    return sum(len(labels) for _, labels in batches[WARM_UP_STEPS:]) / (time.perf_counter() - start)


def embedding_bag(data: Data, threads: int) -> float:
    torch.set_num_threads(threads)
    table, head = nn.EmbeddingBag(KEYS + 1, DIM, mode="sum", sparse=True), mlp()
    nn.init.uniform_(table.weight, -0.01, 0.01)
    optimizers = (
        torch.optim.Adagrad(table.parameters(), ROW_LR),
        torch.optim.Adam(head.parameters(), DENSE_LR, fused=True),
    )

    def step(keys: Tensor, labels: Tensor) -> None:
        logits = head(table(keys.view(-1, 1)).view(len(keys), -1))
        F.binary_cross_entropy_with_logits(logits[:, 0], labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return examples_a_second(step, data)


def torchrec(data: Data, threads: int) -> float:
    """The fused tables that TorchRec runs on a CPU, called without its wrappers."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fused

    torch.set_num_threads(threads)
    per_slot = KEYS // SLOTS
    tables = fused.SplitTableBatchedEmbeddingBagsCodegen(
        [(per_slot, DIM, fused.EmbeddingLocation.HOST, fused.ComputeDevice.CPU)] * SLOTS,
        optimizer=fused.OptimType.EXACT_ADAGRAD,
        learning_rate=ROW_LR,
    )
    head = mlp()
    optimizer = torch.optim.Adam(head.parameters(), DENSE_LR, fused=True)
    offsets = torch.arange(SLOTS * BATCH + 1)

    def step(rows: Tensor, labels: Tensor) -> None:
        logits = head(tables(rows.t().flatten(), offsets[: rows.numel() + 1]))
        F.binary_cross_entropy_with_logits(logits[:, 0], labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return examples_a_second(step, ((data[0] - 1) % per_slot, data[1]))


def _lock_free_half(rows: Tensor, sums: Tensor, head: nn.Module, data: Data, rates: Any) -> None:
    torch.set_num_threads(1)
    optimizer = torch.optim.Adam(head.parameters(), DENSE_LR, fused=True)

    def step(keys: Tensor, labels: Tensor) -> None:
        flat = keys.view(-1)
        pooled = rows.index_select(0, flat).requires_grad_()
        logits = head(pooled.view(len(keys), -1))
        F.binary_cross_entropy_with_logits(logits[:, 0], labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        # Without sorting, so a key that repeats is updated once for each use.
        assert pooled.grad is not None
        sums.index_add_(0, flat, pooled.grad.square())
        direction = pooled.grad.div_(sums.index_select(0, flat).sqrt_().add_(1e-10))
        rows.index_add_(0, flat, direction, alpha=-ROW_LR)

    rates.put(examples_a_second(step, data))


def lock_free(data: Data) -> float:
    rows = torch.empty(KEYS + 1, DIM).uniform_(-0.01, 0.01).share_memory_()
    shared = rows, torch.zeros_like(rows).share_memory_(), mlp().share_memory()
    context = multiprocessing.get_context("fork")
    rates = context.SimpleQueue()
    halves = zip(*(part.chunk(2) for part in data), strict=True)
    processes = [context.Process(target=_lock_free_half, args=(*shared, h, rates)) for h in halves]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode != 0:
            sys.exit("a lock-free process has died")
    return float(sum(rates.get() for _ in processes))


if __name__ == "__main__":
    torch.set_num_threads(1)
    peer, loaded = sys.argv[1], torch.load(sys.argv[2])
    if peer == "lock-free":
        print(lock_free(loaded))
    else:
        print({"bag": embedding_bag, "torchrec": torchrec}[peer](loaded, int(sys.argv[3])))
