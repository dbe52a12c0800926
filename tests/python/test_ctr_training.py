"""The click-through trainer against plain PyTorch, under every layout and dense mode."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tomli_w
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner
from xxhash import xxh3_64_intdigest

import tugline
from nodes import free_port
from reference import assert_same_bits
from tugline._base.native import core
from tugline._cli.commands import app
from tugline._ctr import run as ctr_run
from tugline._ctr.folder import read_model

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SLOTS, VALUES, DIM, BATCH, ROW_LR, DENSE_LR = "abc", 40, 4, 8, 0.1, 0.01
# With 2 workers of 8, the last global batch leaves one short and the other without examples.
ROWS = 16 * 50 + 5

ENTRY = """
import torch

class Head(torch.nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.a, self.b = torch.nn.Linear(inputs, 6), torch.nn.Linear(6, 1)

    def forward(self, pooled, dense):
        return self.b(self.a(pooled.flatten(1)).tanh())

def build(slots, dim):
    torch.manual_seed(3)
    return Head(slots * dim)
"""

random = np.random.default_rng(0)
# By row and slot. The first slot has one value, and the others from none to three.
BAGS = [
    [random.integers(VALUES, size=random.integers(4) if slot else 1).tolist() for slot in range(3)]
    for _ in range(ROWS)
]
LABELS = [int(random.random() < (0.9 if bags[0][0] % 2 else 0.1)) for bags in BAGS]
WEIGHTS = random.choice([0.5, 1.0, 2.0], ROWS).tolist()
KEYS = np.array(
    [
        xxh3_64_intdigest(str(value).encode(), xxh3_64_intdigest(slot.encode()))
        for slot in SLOTS
        for value in range(VALUES)
    ],
    dtype=np.uint64,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    lines = [
        ",".join([*("|".join(map(str, bag)) for bag in bags), str(weight), str(label)])
        for bags, weight, label in zip(BAGS, WEIGHTS, LABELS, strict=True)
    ]
    Path("log.csv").write_text("\n".join(["a,b,c,w,y", *lines]))
    Path("head.py").write_text(ENTRY)


def run(pooling="sum", optimizer="adagrad", top=None, **train):
    data = {"train": ["log.csv"], "test": ["log.csv"], "label": "y", "weight": "w"}
    job = {
        "kind": "ctr",
        "output": "model",
        "data": data | {"multi": {"b": "|", "c": "|"}},
        "table": {"optimizer": optimizer, "lr": ROW_LR},
        "model": {"entry": "head.py:build", "dim": DIM, "pooling": pooling},
        "train": {"batch_size": BATCH, "lr": DENSE_LR, "threads": 1} | train,
    }
    Path("job.toml").write_text(tomli_w.dumps(job | (top or {})))
    return CliRunner().invoke(app, ["run", "job.toml", "--report", "report.json"])


def trained(**settings):
    """The head's weights, the rows and the report."""
    result = run(**settings)
    assert result.exit_code == 0, result.output
    saved = read_model(Path("model"))
    with tugline.SparseTable.load(saved.table) as table:
        rows = torch.from_numpy(table.pull(KEYS, create=False))
    state = {name: saved.tensors[name] for name in ("a.weight", "a.bias", "b.weight", "b.bias")}
    return state | {"rows": rows}, json.loads(Path("report.json").read_text())


def plain(pooling, workers=2, k=None):
    """With `k`, each worker has a head of its own, and they are averaged every so many steps."""
    scope = {}
    exec(ENTRY, scope)
    heads = [scope["build"](len(SLOTS), DIM) for _ in range(workers if k else 1)]
    with tugline.SparseTable(DIM, initial_range=ctr_run._INITIAL_RANGE) as fresh:
        start = torch.from_numpy(fresh.pull(KEYS))
    table = nn.EmbeddingBag.from_pretrained(start, freeze=False, mode=pooling, sparse=True)
    rows_optimizer = torch.optim.Adagrad(table.parameters(), ROW_LR)
    optimizers = [torch.optim.Adam(head.parameters(), DENSE_LR) for head in heads]

    def loss_of(head, rows, total_weight):
        bags = [[VALUES * s + v for v in bag] for row in rows for s, bag in enumerate(BAGS[row])]
        offsets = torch.tensor([0, *map(len, bags)]).cumsum(0)[:-1]
        pooled = table(torch.tensor([index for bag in bags for index in bag]), offsets)
        logits = head(pooled.view(len(rows), len(SLOTS), DIM), None)[:, 0]
        labels, weights = (torch.tensor(each)[rows].float() for each in (LABELS, WEIGHTS))
        return F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum").div(
            total_weight
        )

    def average():
        for same in zip(*(head.parameters() for head in heads), strict=True):
            mean = torch.stack(same).mean(0).detach()
            for parameter in same:
                parameter.data.copy_(mean)

    for step, batch in enumerate(torch.arange(ROWS).split(workers * BATCH), 1):
        shares = batch.split(BATCH) if k else [batch]
        for head, optimizer, share in zip(heads, optimizers, shares, strict=False):
            optimizer.zero_grad()
            loss_of(head, share.tolist(), torch.tensor(WEIGHTS)[batch].sum()).backward()
            for parameter in head.parameters():
                parameter.grad *= len(heads)
            optimizer.step()
        rows_optimizer.step()
        rows_optimizer.zero_grad()
        if k and step % k == 0:
            average()
    average()
    return heads[0].state_dict() | {"rows": table.weight.detach()}


@pytest.mark.parametrize(
    ("pooling", "workers", "processes"), [("sum", 1, False), ("mean", 3, False), ("sum", 2, True)]
)
def test_sync_equals_plain_pytorch(pooling, workers, processes):
    state, report = trained(pooling=pooling, workers=workers, processes=processes, shuffle_window=0)
    torch.testing.assert_close(state, plain(pooling, workers), atol=1e-4, rtol=1e-3)
    assert report["train"]["examples"] == report["test"]["examples"] == ROWS


@pytest.mark.first(1)
@pytest.mark.parametrize("optimizer", ["adagrad", "show_click"])
def test_sync_repeats_its_bits_whatever_the_shards_and_passes(optimizer):
    settings = {"optimizer": optimizer, "epochs": 2, "shuffle_window": 200}
    first, report = trained(**settings)
    assert report["test"]["auc"] > 0.85
    assert_same_bits(trained(**settings, shards=3, memory_mb=0.001)[0], first)
    assert_same_bits(trained(**settings, shards=1, memory_mb=0.03, processes=True)[0], first)
    assert not torch.equal(trained(**settings | {"shuffle_window": 0})[0]["rows"], first["rows"])


def test_show_click_counts_every_use_of_a_key():
    rows = trained(optimizer="show_click", pooling="mean")[0]["rows"]
    expected = torch.zeros(len(KEYS), 2)
    for bags, label in zip(BAGS, LABELS, strict=True):
        for slot, bag in enumerate(bags):
            for value in bag:
                expected[VALUES * slot + value] += torch.tensor([1, label])
    torch.testing.assert_close(rows[:, :2], expected)


@pytest.mark.parametrize("processes", [False, True])
def test_k_step_equals_plain_pytorch(processes):
    state, _ = trained(dense_mode="k_step", k=4, processes=processes, shuffle_window=0)
    torch.testing.assert_close(state, plain("sum", k=4), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("processes", [False, True])
def test_async_applies_every_push_and_learns(processes):
    _, report = trained(dense_mode="async", epochs=2, processes=processes)
    assert report["test"]["auc"] > 0.85
    tensors = read_model(Path("model")).tensors
    pushes = 2 * -(-ROWS // BATCH)
    assert [tensors[f"{name}@step"] for name in ("a.weight", "a.bias")] == [pushes] * 2


def test_workers_and_shards_on_other_hosts(processes):
    address = f"127.0.0.1:{free_port()}"
    processes.node(address, host="b")
    assert_same_bits(trained(top={"cluster": {"listen": address}})[0], trained()[0])


@pytest.mark.parametrize(("victim", "rank"), [("a worker", 1), ("a shard", 3)])
def test_a_killed_node_is_named(monkeypatch, victim, rank):
    sites, open_server = [], core.ParameterServerJob
    monkeypatch.setattr(
        core, "ParameterServerJob", lambda *a: sites.append(open_server(*a)) or sites[0]
    )
    monkeypatch.setattr(
        ctr_run.Progress, "show", lambda *_: os.kill(sites[0].nodes()[rank][1], signal.SIGKILL)
    )
    result = run(processes=True, memory_mb=0.001)
    assert result.exit_code == 1
    assert f"rank {rank} (pid " in result.output
    assert "SIGKILL" in result.output
    assert psutil.Process().children() == []


def test_an_op_that_fails_on_one_worker_ends_all_and_is_named():
    looks_up = "self.a.bias[(pooled[0, 0, 0] > 0).long() * 100 + torch.arange(6)] + self.a("
    Path("head.py").write_text(ENTRY.replace("self.b(self.a(", f"self.b({looks_up}"))
    result = run()
    assert result.exit_code == 1
    assert "aten::index" in result.output
    assert "head.py:10" in result.output
