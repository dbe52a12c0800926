import os
import random
import signal
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from models import MLP
from nodes import TUGLINE, ending
from reference import assert_same_bits, pipeline, sgd
from tugline import ConfigError, DataLoader, Recovery


class Sentences:
    """Examples of several lengths, with random noise. It logs which process reads which."""

    def __init__(self, log, count=46, broken=None):
        self.log, self.count, self.broken = log, count, broken
        self.draw = random.random

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(self.log, "a") as log:  # noqa: PTH123
            log.write(f"{os.getpid()} {index}\n")
        if index == self.broken:
            raise FileNotFoundError(f"no sentence {index}")
        length = 3 + index * 7 % 11 // 5
        noise = torch.randn(length, 8) + np.random.rand() + self.draw()
        return {"ids": (torch.arange(length) + index) % 19, "noise": noise}


def padded(examples):
    ids = [each.pop("ids") for each in examples]
    return {
        "ids": pad_sequence(ids, batch_first=True, padding_side="left"),
        "labels": pad_sequence(ids, batch_first=True, padding_value=-100, padding_side="left"),
        "noise": pad_sequence([each["noise"] for each in examples], True, padding_side="left"),
    }


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(19, 8), nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 19))


def tagging_loss(model, batch):
    """It depends on the padding, and is no mean over rows."""
    x = (model[0](batch["ids"]) + batch["noise"]).cumsum(1)
    return F.cross_entropy(model[3](model[2](model[1](x))).flatten(0, 1), batch["labels"].flatten())


def sentences(log, **keywords):
    return DataLoader(Sentences(log, **keywords), 8, shuffle=True, collate_fn=padded, seed=3)


def reads_in(log):
    reads = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
    log.write_text("")
    return reads


def train_plain(model, loss_fn, batches):
    optimizer = sgd(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss_fn(model, batch.load()).backward()
        optimizer.step()
    return model.state_dict()


def test_an_epoch_has_each_example_once_and_goes_on_from_a_saved_position():
    def loader(**keywords):
        return DataLoader(range(10), 4, **{"shuffle": True, "seed": 1} | keywords)

    def epoch(of):
        return [batch.load().tolist() for batch in of]

    whole = loader()
    first, second = epoch(whole), epoch(whole)
    assert (len(whole), whole.epoch, list(map(len, first))) == (3, 2, [4, 4, 2])
    assert sorted(n for batch in first for n in batch) == list(range(10))
    assert first != second
    assert epoch(loader(shuffle=False, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    for given in range(4):
        stopped, resumed = loader(), loader(seed=2)
        list(zip(range(given), stopped, strict=False))
        resumed.load_state_dict(stopped.state_dict())
        rest = [batch for _ in range(resumed.epoch, 2) for batch in epoch(resumed)]
        assert rest == (first + second)[given:]
    next(iter(left := loader()))
    assert epoch(left) == second


def test_loading_leaves_the_callers_random_numbers_alone(tmp_path):
    batch = next(iter(sentences(tmp_path / "log")))
    states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    assert_same_bits(batch.load(), batch.load())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert random.getstate() == states[2]


def test_unusable_arguments_are_refused():
    with pytest.raises(ConfigError, match="must have __len__ and __getitem__, and is a generator"):
        DataLoader((n for n in range(3)), 2)
    with pytest.raises(ConfigError, match="batch_size must be a whole number of at least 1, not 0"):
        DataLoader(range(3), 0)
    with pytest.raises(ConfigError, match="collate_fn must be callable"):
        DataLoader(range(3), 2, collate_fn=3)
    next(iter(longer := DataLoader(range(5), 2)))
    with pytest.raises(ConfigError, match="with 5 examples, and this one has 3"):
        DataLoader(range(3), 2).load_state_dict(longer.state_dict())
    with pytest.raises(ConfigError, match="must come from a DataLoader's state_dict"):
        longer.load_state_dict({"epoch": 1})


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 1, "replicas": 2},
        {"stages": 2, "replicas": 3},
        {"stages": 1, "replicas": 2, "tensor_parallel": 2, "numerics": "fast"},
    ],
)
def test_each_replica_reads_its_own_rows_of_the_batch_that_a_script_would_make(tmp_path, layout):
    log, model = tmp_path / "log", tagger()
    loader, batches = sentences(log), []
    with pipeline(model, tagging_loss, sgd(model.parameters()), **layout) as pipe:
        for _ in range(2):
            log.write_text("")
            for batch in loader:
                pipe.step(batch)
                batches.append(batch)
        reads, state = reads_in(log), pipe.state_dict()
        copies = layout.get("tensor_parallel", 1)
        assert Counter(index for _, index in reads) == dict.fromkeys(range(46), copies)
        assert len({pid for pid, _ in reads}) == layout["replicas"] * copies
        assert sum(pid == os.getpid() for pid, _ in reads) <= 24

        # The last row is another replica's.
        loader.dataset.broken = next(iter(sentences(log))).indices[-1]
        loader.load_state_dict(sentences(log).state_dict())
        with pytest.raises(FileNotFoundError, match="no sentence") as caught:
            pipe.step(next(iter(loader)))
        assert f"example {loader.dataset.broken} of" in caught.value.__notes__[0]
        assert_same_bits(pipe.state_dict(), state)
        loader.dataset.broken = None
        assert pipe.evaluate(batches[0]) == pipe.evaluate(batches[0].load())
    # Micro-batches sum in another order.
    expected = train_plain(tagger(), tagging_loss, batches)
    torch.testing.assert_close(state, expected, rtol=1e-4, atol=1e-5)

    if "numerics" not in layout:
        model = tagger()
        with pipeline(model, tagging_loss, sgd(model.parameters()), stages=1) as pipe:
            for batch in batches:
                pipe.step(batch)
        assert_same_bits(model.state_dict(), state)


def mixed(examples):
    x, y = torch.utils.data.default_collate(examples)
    return x + x[torch.randperm(len(x))], y


def centred(examples):
    x, y = torch.utils.data.default_collate(examples)
    return x - x.mean(0), y


class Pairs:
    def __init__(self, member=None):
        self.member, self.home = member, os.getpid()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if isinstance(self.member, str) and os.getpid() != self.home:
            raise FileNotFoundError("this host lacks the files")
        return torch.randn(16), torch.randn(16)


@pytest.mark.first(2)
@pytest.mark.parametrize(
    ("dataset", "collate_fn", "cause"),
    [
        (Pairs(), mixed, "collate_fn draws random numbers"),
        (Pairs(), centred, "collate_fn makes other rows of a part of a batch"),
        (Pairs(threading.Lock()), None, "the dataset cannot be pickled"),
        (Pairs(np.random.default_rng()), None, "has a random generator of its own"),
        (Pairs("local"), None, "(?s)a replica cannot load its rows: .*lacks the files"),
        (Pairs(np.empty(1 << 29, np.uint8)), None, "over 256 MiB in memory"),
    ],
)
def test_rank_0_loads_what_replicas_would_load_differently_and_says_why(dataset, collate_fn, cause):
    model, batches = MLP.model(), list(DataLoader(dataset, 8, collate_fn=collate_fn))
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), stages=1, replicas=2) as pipe:
        with pytest.warns(UserWarning, match=cause) as caught:
            list(map(pipe.step, batches))
        assert len(caught) == 1
    torch.testing.assert_close(model.state_dict(), train_plain(MLP.model(), MLP.loss_fn, batches))


@pytest.mark.first(0)
@pytest.mark.parametrize("replicas", [2])
def test_a_lost_node_changes_no_bit_and_a_resumed_run_reads_only_the_rest(tmp_path, replicas):
    def run(last_step, folder, kills_at=None):
        model, loader = tagger(), sentences(tmp_path / "log")
        recovery = Recovery(tmp_path / folder, every=5, state={"loader": loader})
        keywords = {"stages": 1, "replicas": replicas, "recovery": recovery}
        with pipeline(model, tagging_loss, sgd(model.parameters()), **keywords) as pipe:
            for batch in (each for _ in range(loader.epoch, 2) for each in loader):
                if pipe.steps_done == kills_at:
                    os.kill(pipe.nodes[1].pid, signal.SIGKILL)
                pipe.step(batch)
                if pipe.steps_done == last_step:
                    break
        return model.state_dict(), {index for _, index in reads_in(tmp_path / "log")}

    expected, _ = run(12, "whole")
    run(9, "parts", kills_at=8)
    state, read = run(12, "parts")
    assert_same_bits(state, expected)
    assert len(read) == 46 - 3 * 8


ENTRY = """
import numpy as np, os, torch, tugline

class Rows:
    def __init__(self):
        self.rows = np.memmap("rows.bin", np.float32, "r", shape=(1 << 27, 3))

    def __len__(self):
        return 20

    def __getitem__(self, index):
        with open("readers.txt", "a") as log:
            log.write(f"{os.getpid()} {index}\\n")
        return torch.tensor(self.rows[index] + index)

def build():
    model = torch.nn.Linear(2, 1)
    return {
        "model": model,
        "loss_fn": lambda model, b: (model(b[:, :2]) - b[:, 2:]).square().mean(),
        "optimizer": torch.optim.Adam(model.parameters()),
        "batches": tugline.DataLoader(Rows(), 4, shuffle=True),
    }
"""
JOB = """
kind = "pipeline"
entry = "entry.py:build"
steps = {steps}
seed = 1
stages = 1
replicas = 2
[checkpoint]
dir = "saved"
"""


@pytest.mark.first(0)
@pytest.mark.parametrize("stop", [7])
def test_a_job_file_resumes_without_reading_what_it_has_trained_on(tmp_path, processes, stop):
    (tmp_path / "entry.py").write_text(ENTRY)
    (tmp_path / "rows.bin").touch()
    os.truncate(tmp_path / "rows.bin", 12 << 27)
    reads = []
    for steps in (stop, 10):
        (tmp_path / "job.toml").write_text(JOB.format(steps=steps))
        status, output = ending(processes.start(TUGLINE, "run", tmp_path / "job.toml"), 170)
        assert (status, "warning" in output) == (0, False), output
        reads += reads_in(tmp_path / "readers.txt")
    assert Counter(index for _, index in reads) == dict.fromkeys(range(20), 2)
    assert len({pid for pid, _ in reads}) == 4
