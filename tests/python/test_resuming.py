"""A script that is run again goes on as the plain script would, or says why it cannot."""

import functools
import itertools
import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader

from crashes import contents_of
from nodes import TUGLINE, ending
from reference import names_in
from test_recovery import kill_a_node
from tugline import (
    CheckpointError,
    ConfigError,
    NodeError,
    Pipeline,
    Recovery,
    SparseEmbedding,
    SparseTable,
)

ROWS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings("ignore:.*worker processes in total")


def network(activation=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), activation(), nn.Linear(4, 1))


def mse(model, rows):
    return functional.mse_loss(model(rows[:, :2]), rows[:, 2:])


def opened(folder, model=None, loss_fn=mse, lr=0.1, stages=1, every=2, **keywords):
    model = network() if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr)
    recovery = Recovery(folder, every, **keywords)
    return Pipeline(model, loss_fn, optimizer, stages=stages, micro_batches=1, recovery=recovery)


def train(pipe, until):
    while pipe.steps_done < until:
        pipe.step(ROWS)


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def test_a_second_job_is_refused_until_the_first_has_ended_in_any_way(tmp_path, processes):
    with opened(tmp_path) as first:
        with pytest.raises(CheckpointError, match="in use by a pipeline of this process"):
            opened(tmp_path)
        train(first, 2)
    assert names_in(tmp_path) == ["step-000000002"]

    # Its child outlives it, as a DataLoader's worker may.
    script = (
        "import os, sys, pathlib; from tugline._storage.locks import FolderLock\n"
        "claim = FolderLock(pathlib.Path(sys.argv[1]))\n"
        "if child := os.fork(): print(child, flush=True)\n"
        "__import__('time').sleep(60)"
    )
    holder = processes.start(sys.executable, "-c", script, tmp_path)
    child = int(holder.stdout.readline())
    try:
        with pytest.raises(CheckpointError, match=f"another job .process {holder.pid} on"):
            opened(tmp_path)
        holder.kill()
        holder.wait()
        with opened(tmp_path) as pipe:
            assert pipe.steps_done == 2
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_job_whose_folder_was_taken_neither_saves_there_nor_recovers_from_it(tmp_path):
    folder = tmp_path / "saved"
    first = opened(folder, stages=2)
    train(first, 2)
    first._manager.wait()
    shutil.rmtree(folder)
    with opened(folder, lr=0.5) as second:
        train(second, 2)
        with pytest.raises(CheckpointError, match="is in use"):  # noqa: PT012
            train(first, 4)
            first._manager.wait()
            train(first, 5)
    before = contents_of(folder)
    kill_a_node()
    with pytest.raises(NodeError, match="no longer the checkpoint that this job wrote"):
        train(first, 6)
    with pytest.warns(UserWarning, match="nothing was written back"):
        first.close()
    assert contents_of(folder) == before


def test_going_back_deletes_only_what_later_saves_supersede(tmp_path, caplog):
    with opened(tmp_path, every=5) as pipe:
        train(pipe, 20)
    before = contents_of(tmp_path)
    with opened(tmp_path) as pipe:
        assert "resuming after step 20, from" in caplog.text
        pipe.load(tmp_path / "step-000000015")
        pipe.evaluate(ROWS)
    assert contents_of(tmp_path) == before
    with opened(tmp_path) as pipe:
        pipe.load(tmp_path / "step-000000015")
        train(pipe, 17)
    assert steps_in(tmp_path) == [16, 17, 20]
    with opened(tmp_path, every=3) as pipe:
        assert pipe.steps_done == 17
        train(pipe, 22)
    assert steps_in(tmp_path) == [21, 22]


def test_a_clock_that_was_set_back_does_not_hide_the_last_checkpoint(tmp_path, monkeypatch):
    with opened(tmp_path) as pipe:
        train(pipe, 2)
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    for steps in (2, 4):
        with opened(tmp_path) as pipe:
            assert pipe.steps_done == steps
            train(pipe, steps + 2)


SOURCE = """
import torch
from torch import nn
from torch.nn import functional as F

WEIGHT = 0.5
args = __import__("argparse").Namespace(scale=2.0, device="cpu")
criterion = nn.HuberLoss(delta=1.0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Dropout(0.0))
        self.head, self.squash, self.home = nn.Linear(4, 1), F.softsign, "/data/first"

    def forward(self, x):
        return self.head(self.squash(F.gelu(self.body(x))))

def penalty(model):
    return sum(p.abs().sum() for p in model.parameters()).to(args.device) * args.scale

def loss(model, rows):
    error = criterion(model(rows[:, :2]), rows[:, 2:])
    return error + WEIGHT * penalty(model).clamp(max=9)
"""


def script(folder, source, file="train.py", **keywords):
    names = {}
    exec(compile(source, file, "exec"), names)
    return opened(folder, names["Net"](), names["loss"], **keywords)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with script(folder := tmp_path_factory.mktemp("trained"), SOURCE) as pipe:
        train(pipe, 2)
    return folder


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("nn.Tanh", "nn.ReLU", "the module body.1 is a ReLU and was a Tanh"),
        ("Dropout(0.0)", "Dropout(0.1)", "p of the module body.2 is 0.1 and was 0.0"),
        (", nn.Dropout(0.0)", "", "the module body.2 is gone"),
        ("F.softsign", "F.silu", "squash of the model is silu and was softsign"),
        ("F.gelu", "F.relu", "the code of forward of the model has changed"),
        ("error +", "error -", "the code of the loss has changed"),
        ("max=9", "min=9", "the code of the loss has changed"),
        ("p.abs()", "p.square()", "the code of penalty of the loss has changed"),
        ("WEIGHT = 0.5", "WEIGHT = 0.1", "WEIGHT of the loss is 0.1 and was 0.5"),
        ("scale=2.0", "scale=3.0", "penalty.args.scale of the loss is 3.0 and was 2.0"),
        ("delta=1.0", "delta=2.0", "criterion.delta of the loss is 2.0 and was 1.0"),
    ],
)
def test_another_experiment_is_refused_by_name(trained, caplog, old, new, named):
    before = contents_of(trained)
    with pytest.raises(CheckpointError, match="accept_changes=True") as caught:
        script(trained, SOURCE.replace(old, new))
    assert named in str(caught.value)
    with script(trained, SOURCE.replace(old, new), accept_changes=True) as pipe:
        assert (pipe.steps_done, named in caplog.text) == (2, True)
    assert contents_of(trained) == before


def test_comments_names_paths_and_rates_may_change(trained):
    source = SOURCE.replace("error", "miss").replace("/first", "/second")
    source = source.replace("rows):\n", 'rows):\n    """Text."""\n\n    # More.\n')
    with script(trained, "\n\n" + source, "elsewhere/other.py", lr=0.3) as pipe:
        assert pipe.steps_done == 2


def test_a_model_that_training_has_changed_resumes_as_it_is_and_as_it_was(tmp_path):
    model = network(functools.partial(nn.Dropout, 0.0))
    with opened(tmp_path, model) as pipe:
        model[1].p = 0.2
        train(pipe, 2)
    for again in (model, network(functools.partial(nn.Dropout, 0.0))):
        with opened(tmp_path, again) as pipe:
            assert pipe.steps_done == 2


class Plain:
    """The user's script, without tugline."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer, self.steps_done = model, optimizer, 0

    def step(self, batch):
        self.optimizer.zero_grad()
        (loss := mse(self.model, batch)).backward()
        self.optimizer.step()
        self.steps_done += 1
        return loss.item()


@contextmanager
def trainer(folder, model, optimizer, every=1, **keywords):
    if folder is None:
        yield Plain(model, optimizer)
        return
    recovery = Recovery(folder, every, keep=100, **keywords)
    with Pipeline(model, mse, optimizer, stages=1, micro_batches=1, recovery=recovery) as pipe:
        yield pipe


class Progress:
    epoch = 0

    def state_dict(self):
        return {"epoch": self.epoch, "report": print}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
        assert state["report"] is print


def by_epochs(folder, workers, epochs=4, stop_at=None):
    """Returns each step's rate and batch, and the weights."""
    model, progress, seen = network(), Progress(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    warm_up = lr_scheduler.LinearLR(optimizer, 0.2, total_iters=4)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)
    loader = StatefulDataLoader(ROWS, batch_size=4, shuffle=True, num_workers=workers)
    state = {"warm_up": warm_up, "plateau": plateau, "loader": loader, "progress": progress}
    with trainer(folder, model, optimizer, state=state | {"model": model}) as pipe:
        while progress.epoch < epochs and pipe.steps_done != stop_at:
            for batch in loader:
                if pipe.steps_done == stop_at:
                    break
                seen.append((round(optimizer.param_groups[0]["lr"], 9), batch.tolist()))
                loss = pipe.step(batch)
                warm_up.step()
            else:
                plateau.step(loss)
                progress.epoch += 1
    return seen, model.state_dict()


@pytest.mark.first(1)
@pytest.mark.parametrize(("workers", "steps"), [(0, range(1, 12)), (2, (3, 4))])
def test_schedulers_and_a_loader_go_on_from_each_checkpoint(tmp_path, workers, steps):
    seen, weights = by_epochs(None, workers)
    assert seen[-1][0] < seen[6][0] > seen[0][0]
    assert by_epochs(tmp_path / "all", workers)[0] == seen
    for step in steps:
        name = f"step-{step:09}"
        shutil.copytree(tmp_path / "all" / name, tmp_path / name / name)
        rest, resumed = by_epochs(tmp_path / name, workers)
        assert rest == seen[step:]
        torch.testing.assert_close(resumed, weights)


def test_a_closed_pipeline_goes_on_wherever_its_loop_was_left(tmp_path):
    parts = [by_epochs(tmp_path, 0, stop_at=2), by_epochs(tmp_path, 0, epochs=2)]
    parts += [by_epochs(tmp_path, 0)]
    assert [step for seen, _ in parts for step in seen] == by_epochs(None, 0)[0]


class Counting:
    """An iterator itself, as a hand-written source of batches is."""

    count = 0

    def __next__(self):
        self.count += 1
        return ROWS * self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_batch_that_was_drawn_and_not_trained_on_comes_again(tmp_path):
    with opened(tmp_path, state={"source": (source := Counting())}, lr=0.001) as pipe:
        for _ in range(3):
            pipe.step(micro_batches=[next(source), next(source)])
        next(source)
    for name, count in (("step-000000003", 6), ("step-000000002", 4)):
        with opened(tmp_path, state={"source": (source := Counting())}):
            assert source.count == count
        shutil.rmtree(tmp_path / name)


SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8),
    # It has not changed the rate yet when the first run ends.
    "late": lambda optimizer: lr_scheduler.StepLR(optimizer, 6),
    # It is rightly at its first rate then.
    "cyclic": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
}


def by_steps(folder, steps, kind, catches_up=False, **keywords):
    model, rates = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = SCHEDULERS[kind](optimizer)
    with trainer(folder, model, optimizer, every=2, **keywords) as pipe:
        for _ in range(pipe.steps_done * catches_up):
            scheduler.step()
        while pipe.steps_done < steps:
            rates.append(optimizer.param_groups[0]["lr"])
            pipe.step(ROWS)
            scheduler.step()
    return rates


@pytest.mark.first(1)
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_forgotten_scheduler_is_refused_and_one_that_catches_up_is_not(tmp_path, kind):
    rates = by_steps(tmp_path, 4, kind)
    with pytest.raises(CheckpointError, match=r"started over.*Recovery\(state="):
        by_steps(tmp_path, 8, kind)
    assert steps_in(tmp_path) == [2, 4]
    assert rates + by_steps(tmp_path, 8, kind, catches_up=True) == by_steps(None, 8, kind)
    assert by_steps(tmp_path, 10, kind, accept_changes=True) == rates[:2]


def test_a_scheduler_inside_another_object_gets_its_rate_back(tmp_path):
    def run(folder, steps):
        model, rates = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        inner = SCHEDULERS["cosine"](optimizer)
        outer = SimpleNamespace(state_dict=inner.state_dict, load_state_dict=inner.load_state_dict)
        with trainer(folder, model, optimizer, state={"outer": outer}) as pipe:
            while pipe.steps_done < steps:
                rates.append(optimizer.param_groups[0]["lr"])
                pipe.step(ROWS)
                inner.step()
        return rates

    assert run(tmp_path, 3) + run(tmp_path, 6) == run(None, 6)


def test_a_rate_set_by_hand_may_differ_but_may_not_start_over(tmp_path):
    def run(steps, rate_at):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with trainer(tmp_path, model, optimizer) as pipe:
            for turn in range(steps):
                optimizer.param_groups[0]["lr"] = rate_at(turn, pipe.steps_done)
                pipe.step(ROWS)

    for rate in (0.1, 0.2, 0.1):
        run(1, lambda turn, step, rate=rate: rate)
    run(2, lambda turn, step: 0.1 / (1 + turn))
    with pytest.raises(CheckpointError, match=r"lr is back at its first value, 0.1"):
        run(2, lambda turn, step: 0.1 / (1 + turn))
    run(2, lambda turn, step: 0.1 / (1 + step))


def test_a_folder_of_version_1_resumes_and_says_what_it_lacks(tmp_path, caplog):
    shutil.copytree(Path(__file__).parent / "data/checkpoint_v1", tmp_path / "step-000000002")
    model = nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True)
    with trainer(tmp_path, model, optimizer, state={"source": Counting()}) as pipe:
        assert "it has nothing for state['source']" in caplog.text
        pipe.step(ROWS)
    assert steps_in(tmp_path) == [2, 3]


def test_a_folder_of_version_2_resumes_with_its_state_and_rows(tmp_path):
    """The fixture is of this script after two steps."""

    def run(folder, steps):
        with SparseTable(3, 1) as table:
            model, source = network(), Counting()
            model[1].rows = SparseEmbedding(table)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
            state = {"scheduler": scheduler, "source": source}
            with trainer(folder, model, optimizer, state=state) as pipe:
                began = pipe.steps_done
                while pipe.steps_done < steps:
                    table.push([pipe.steps_done], ROWS[:1])
                    pipe.step(next(source))
                    scheduler.step()
            return began, model.state_dict(), table.pull([0, 1, 2])

    shutil.copytree(Path(__file__).parent / "data/checkpoint_v2", tmp_path / "step-000000002")
    began, *resumed = run(tmp_path, 3)
    assert began == 2
    torch.testing.assert_close(resumed, run(None, 3)[1:])


def test_state_that_cannot_be_saved_is_refused_before_any_step(tmp_path):
    with pytest.raises(ConfigError, match=r"state\['rows'\] is a Tensor, which has no state_dict"):
        Recovery(tmp_path, state={"rows": ROWS})
    source = Counting()
    source.count = itertools.count()
    with opened(tmp_path, state={"source": source}) as pipe:
        with pytest.raises(CheckpointError, match=r"state\['source'\].count is a count"):
            pipe.step(ROWS)
        assert pipe.steps_done == 0


ENTRY = """
import os, time, torch

class Scheduler:
    def step(self): pass
    def load_state_dict(self, state): pass
    def state_dict(self):
        time.sleep(60 * os.path.exists("slow save"))
        return {}

def batches():
    for step in range(100):
        if step == 3 and not os.path.exists("waits"):
            open("waits", "w").close()
            time.sleep(60)
        yield torch.ones(4, 2)

def build(scale):
    model = torch.nn.Linear(2, 1)
    return {
        "model": model,
        "loss_fn": lambda model, x: model(x).mean(),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "scheduler": Scheduler(),
        "batches": batches(),
    }
"""
JOB = """
kind = "pipeline"
entry = "entry.py:build"
stages = 1
steps = 5
[args]
scale = 1
[checkpoint]
dir = "saved"
every = 2
"""


def test_sigterm_ends_a_job_within_its_grace_and_other_args_are_refused(tmp_path, processes):
    def start(name, *flags, grace=10):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "entry.py").write_text(ENTRY)
        (folder / "job.toml").write_text(f"{JOB}grace = {grace}")
        return processes.start(TUGLINE, "run", folder / "job.toml", *flags)

    jobs = {"stalled": start("stalled"), "slow": start("slow", grace=3)}
    for name, job in jobs.items():
        while not all(any((tmp_path / name).glob(f)) for f in ("waits", "saved/*/*.json")):
            assert job.poll() is None, ending(job)
            time.sleep(0.02)
    (tmp_path / "slow/slow save").touch()
    for job in jobs.values():
        job.terminate()
    # The wait for a batch is given up, and the save is made. One that is too slow is given up too.
    for name, said, steps in (("stalled", "after step 3", [2, 3]), ("slow", "too late", [2])):
        status, output = ending(jobs[name])
        assert (status, said in output, steps_in(tmp_path / name / "saved")) == (143, True, steps)
    (tmp_path / "slow/slow save").unlink()
    again, other = start("slow"), start("stalled", "--arg", "scale=2")
    status, output = ending(again)
    assert (status, "trained 3 steps" in output) == (0, True)
    status, output = ending(other)
    assert (status, "accept_changes = true in [checkpoint]" in output) == (1, True)
    assert "[args] scale is '2' and was 1" in output
