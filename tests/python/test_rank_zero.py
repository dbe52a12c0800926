"""Rank 0 only coordinates: what it holds, reads, writes and sends must not grow with the job."""

import ctypes
import gc
import json
import os
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tugline
from models import Case, regression_loss
from nodes import ending, free_port
from reference import assert_same_bits, names_in, pipeline
from resident import peak_mebibytes, reset_own_peak
from tugline import CheckpointError, Recovery


def layers(width, depth):
    def build():
        return nn.Sequential(
            *(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh()))
        )

    return Case(build, lambda rows: tuple(torch.randn(2, rows, width)), regression_loss)


SMALL = layers(192, 4)
LARGE, LARGE_MIB = layers(512, 48), 48


@contextmanager
def opened(case, make_optimizer=torch.optim.AdamW, weights=None, **keywords):
    with torch.device("meta" if weights else "cpu"):
        model = case.model()
    optimizer = make_optimizer(model.parameters())
    keywords = {"micro_batches": 2, "numerics": "fast", "weights": weights} | keywords
    with pipeline(model, case.loss_fn, optimizer, **keywords) as pipe:
        yield pipe, optimizer


def train_plain(case, batches, make_optimizer):
    optimizer = make_optimizer((model := case.model()).parameters())
    for batch in batches:
        optimizer.zero_grad()
        case.loss_fn(model, batch).backward()
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()["state"]


def io_mebibytes(pid, counter):
    return int(re.search(rf"{counter}: (\d+)", Path(f"/proc/{pid}/io").read_text())[1]) / 2**20


def growth_during(work):
    """The MiB by which this process's resident memory rises at its peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    reset_own_peak()
    before = peak_mebibytes()
    work()
    return peak_mebibytes() - before


@pytest.mark.long
@pytest.mark.first(1)
@pytest.mark.parametrize("layout", [{"stages": 1, "replicas": 2}, {"stages": 2}])
def test_rank_0_holds_nothing_twice(tmp_path, layout):
    with opened(LARGE, **layout) as (pipe, optimizer):
        pipe.step(LARGE.batches(1, 2)[0])
        assert growth_during(lambda: pipe.save(tmp_path)) < 0.2 * LARGE_MIB
        assert growth_during(lambda: pipe.load(tmp_path)) < 0.5 * LARGE_MIB
        pipe.step(LARGE.batches(1, 2)[0])
        assert growth_during(pipe.state_dict) < 1.2 * LARGE_MIB
        # It gives up half of the gradients, and gains the other half of two moments.
        assert growth_during(pipe.close) < LARGE_MIB
    assert sum(each["exp_avg"].nbytes for each in optimizer.state.values()) >> 20 == LARGE_MIB


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "make_optimizer", [torch.optim.AdamW, lambda each: torch.optim.RMSprop(each, momentum=0.5)]
)
def test_each_rank_writes_and_reads_its_own_part_of_a_meta_model(tmp_path, make_optimizer):
    save_file(LARGE.model().state_dict(), weights := tmp_path / "model.safetensors")
    batch, share = LARGE.batches(1, 2)[0], 3 * LARGE_MIB / 3

    def moved_by_each_rank(counter, work):
        before = [io_mebibytes(node.pid, counter) for node in pipe.nodes]
        work()
        return [io_mebibytes(x.pid, counter) - b for x, b in zip(pipe.nodes, before, strict=True)]

    with opened(LARGE, make_optimizer, weights, stages=3) as (pipe, _):
        pipe.step(batch)
        written = moved_by_each_rank("wchar", lambda: pipe.save(tmp_path / "saved"))
        assert written == pytest.approx([share] * 3, rel=0.2)
        expected = [pipe.step(batch) for _ in range(2)]
        # Each verifies a third of the files, and reads its own third.
        read = moved_by_each_rank("rchar", lambda: pipe.load(tmp_path / "saved"))
        assert read == pytest.approx([2 * share] * 3, rel=0.3)
        assert growth_during(lambda: pipe.load(tmp_path / "saved")) < 0.3 * LARGE_MIB
        assert [pipe.step(batch) for _ in range(2)] == expected

    # The planner has yet to lay the ranks out, and they verify the files all the same.
    with opened(LARGE, make_optimizer, weights, ranks=2) as (pipe, _):
        assert growth_during(lambda: pipe.load(tmp_path / "saved")) < 0.3 * LARGE_MIB
        assert [pipe.step(batch) for _ in range(2)] == pytest.approx(expected, rel=1e-4)
        damaged = max((tmp_path / "saved").iterdir(), key=lambda file: file.stat().st_size)
        with damaged.open("r+b") as file:
            file.seek(-9, os.SEEK_END)
            file.write(b"damage")
        with pytest.raises(CheckpointError, match=f"{damaged.name} has been altered"):
            pipe.load(tmp_path / "saved")
        assert pipe.steps_done == 3


LAYOUTS = {
    "one": {"stages": 1},
    "replicas": {"stages": 1, "replicas": 2},
    "weights": {"stages": 1, "replicas": 3, "shard_weights": True},
    "tensor": {"stages": 2, "tensor_parallel": 2},
    "all": {"stages": 1, "replicas": 2, "tensor_parallel": 2, "shard_weights": True},
    "gpus": {"stages": 1, "replicas": 2, "shard_weights": True, "device": "cuda"},
}


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "path",
    ["weights replicas one", "one all tensor weights", "tensor all replicas", "gpus one gpus"],
)
def test_a_checkpoint_in_shards_opens_under_any_layout(tmp_path, path, request):
    if "gpus" in path:
        request.getfixturevalue("simulated_gpu")
    names = path.split()
    batches = SMALL.batches(len(names))
    for step, name in enumerate(names):
        with opened(SMALL, **LAYOUTS[name]) as (pipe, optimizer):
            if step:
                pipe.load(tmp_path)
                # No stage has the state yet, so it goes from file to file.
                pipe.save(tmp_path)
                pipe.load(tmp_path)
            pipe.step(batches[step])
            pipe.save(tmp_path)
            state = pipe.state_dict()
            pipe.step(batches[0])
            pipe.load(tmp_path)
            assert_same_bits(pipe.state_dict(), state)
        version = json.loads((tmp_path / "tugline-manifest.json").read_text())["version"]
        assert version == (2 if name == "one" else 3)
    # Adam magnifies the rounding of gradients that are near 0.
    expected = train_plain(SMALL, batches, torch.optim.AdamW)
    actual = state, optimizer.state_dict()["state"]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_plain_pytorch_reads_the_weights_of_replicas(tmp_path):
    with opened(SMALL, stages=1, replicas=2) as (pipe, _):
        pipe.step(SMALL.batches(1)[0])
        pipe.save(tmp_path)
        saved = {k: v for file in tmp_path.glob("weights-*") for k, v in load_file(file).items()}
        torch.testing.assert_close(saved, dict(pipe.state_dict()), rtol=0, atol=0)


@pytest.mark.first(1)
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, torch.optim.NAdam])
def test_rank_0_stands_in_for_a_host_with_a_folder_of_its_own(
    tmp_path, processes, monkeypatch, make_optimizer
):
    # This path leads each process to its own working directory.
    folder, shared, apart = Path("/proc/self/cwd/saved"), tmp_path / "shared", tmp_path / "apart"
    (apart / "saved").mkdir(parents=True)
    shared.mkdir()
    address, batches = f"127.0.0.1:{free_port()}", SMALL.batches(3)
    for directory in (apart, shared):
        monkeypatch.chdir(directory)
        processes.node(address, host=directory.name)
    with opened(SMALL, make_optimizer, stages=3, cluster=tugline.Cluster(address)) as (pipe, _):
        pipe.step(batches[0])
        pipe.save(folder)
        assert names_in(apart / "saved") == []
        expected = [pipe.step(batch) for batch in batches[1:]]
        # That host's files have the right names and sizes, but were never verified.
        for file in (shared / "saved").iterdir():
            (apart / "saved" / file.name).write_bytes(bytes(file.stat().st_size))
        pipe.load(folder)
        assert [pipe.step(batch) for batch in batches[1:]] == expected


def test_a_recovery_needs_neither_the_loaded_folder_nor_whole_tensors(tmp_path):
    def run(recovery):
        keywords = LAYOUTS["replicas"] | {"shard_weights": True, "recovery": recovery}
        with opened(SMALL, **keywords) as (pipe, _):
            pipe.step(batches[0])
            pipe.save(tmp_path / "first")
            pipe.load(tmp_path / "first")
            shutil.rmtree(tmp_path / "first")
            for step, batch in enumerate(batches[1:]):
                pipe.step(batch)
                if recovery and step in (0, 2):
                    os.kill(pipe.nodes[1].pid, 9)
                    pipe.save(tmp_path / "second")
            return pipe.state_dict()

    batches = SMALL.batches(5)
    assert_same_bits(run(Recovery(tmp_path / "periodic", every=3)), run(None))


def test_format_version_3_opens():
    """The fixture is of two replicas with shard_weights, after a step with a rate of 0."""
    model = nn.Linear(128, 128, bias=False)
    with pipeline(model, regression_loss, torch.optim.SGD(model.parameters()), stages=1) as pipe:
        pipe.load(Path(__file__).parent / "data" / "checkpoint_v3")
    assert torch.equal(model.weight, torch.arange(128.0)[:, None].expand(128, 128))


MANY_RANKS = """
import json, sys, torch, tugline
from models import MLP
from reference import plain_step, sgd

replicas, batches = int(sys.argv[1]), MLP.batches(3, rows=32)
model, plain = MLP.model(), MLP.model()
keywords = {"stages": 1, "replicas": replicas, "micro_batches": 16, "threads": 1}

def loss_fn(model, batch):
    return MLP.loss_fn(model, batch) + 0 * model[0].bias[batch[2]].mean()

def rows(last):
    return torch.tensor([0] * 31 + [last])

with tugline.Pipeline(model, loss_fn, sgd(model.parameters()), **keywords) as pipe:
    pipe.step((*batches[0], rows(0)))
    try:
        pipe.step((*batches[1], rows(99)))
        sys.exit("the last replica's step did not fail")
    except tugline.OpError as error:
        assert f"rank {replicas - 1}:" in str(error), error
    with pipe.trace(sys.argv[2]):
        pipe.step((*batches[1], rows(0)))
    print("the step begins", file=sys.stderr, flush=True)
    pipe.step((*batches[2], rows(0)))
    print("the step ends", file=sys.stderr, flush=True)
optimizer = sgd(plain.parameters())
for batch in batches:
    plain_step(plain, MLP.loss_fn, optimizer, batch, 1)
torch.testing.assert_close(model.state_dict(), plain.state_dict())
"""


@pytest.mark.long
@pytest.mark.first(1)
@pytest.mark.parametrize("replicas", [8, 16])
def test_rank_0_talks_to_four_ranks_in_a_step_however_many_there_are(tmp_path, processes, replicas):
    command = sys.executable, "-c", MANY_RANKS, replicas, tmp_path / "trace.json"
    status, output = ending(
        processes.start(*command, cwd=Path(__file__).parent, TUGLINE_LOG="trace"), 170
    )
    assert status == 0, output[-3000:]
    step = output.split("the step begins")[1].split("the step ends")[0]
    peers = re.findall(r"rank 0\b.*(?:sends a message to|has a message from) rank (\d+)", step)
    assert len(set(peers)) == 4
    # For each: the command and its result, and the vote and the decision with their credits.
    assert len(peers) <= 4 * 6 + 4
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["ph"] == "X"}) == replicas
