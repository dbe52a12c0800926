"""Nothing is lost to real kills or a really full disk. `./dev soak` runs these at full length."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import chdir, contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tugline
from reference import assert_same_bits
from served import ask, serve
from test_ctr_job import JOB, SMALL, attempt, log, write
from tugline._ctr.folder import read_model

IS_FULL = bool(os.environ.get("TUGLINE_SOAK"))
KILLS, KILLS_OF_EACH_SAVE, FILLINGS = (1000, 50, 40) if IS_FULL else (6, 1, 3)
KEYS = torch.arange(3000)

pytestmark = pytest.mark.timeout(7200 if IS_FULL else 180)


@pytest.fixture(scope="module")
def start():
    """Forks from a process that has done the imports, so that a kill need not wait for those."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])

    @contextmanager
    def started(function, *arguments):
        ours, theirs = context.Pipe()
        process = context.Process(target=function, args=(theirs, *arguments))
        process.start()
        theirs.close()
        try:
            yield process, ours
        finally:
            process.kill()
            process.join()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield started
    # Other tests count this process's children, and there is no public way to end these two.
    forkserver._forkserver._stop()
    resource_tracker._resource_tracker._stop()


def heard(pipe):
    assert pipe.poll(120)
    return pipe.recv()


class Ranker(nn.Module):
    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.rows = tugline.SparseEmbedding(table)
        self.first = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1))
        self.last = nn.Linear(64, 1)

    def forward(self, keys):
        return self.last(self.first(self.rows(keys)).tanh())


class Batches:
    drawn = 0

    def __next__(self):
        self.drawn += 1
        return torch.randint(500, (8, 3), generator=torch.Generator().manual_seed(self.drawn))

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]


def train(line, folder, steps):
    """Without `steps`, until it is told to end."""
    torch.set_num_threads(1)
    with tugline.SparseTable(8, 1, processes=True) as table:
        model, batches = Ranker(table), Batches()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7)
        state = {"scheduler": scheduler, "batches": batches}
        with tugline.Pipeline(
            model,
            lambda model, keys: (model(keys) - keys[:, :1] % 3).square().mean(),
            optimizer,
            split=["last"],
            numerics="exact",
            micro_batches=2,
            recovery=folder and tugline.Recovery(folder, 3, KILLS, state=state),
        ) as pipe:
            line.send(pipe.steps_done)
            while pipe.steps_done != steps and not line.poll():
                pipe.step(next(batches))
                scheduler.step()
                if steps is None:
                    line.send(pipe.steps_done)
        result = model.state_dict() | {"rows": torch.from_numpy(table.pull(KEYS, create=False))}
        line.send((pipe.steps_done, {key: value.numpy() for key, value in result.items()}))


def result_of(line):
    while isinstance(news := heard(line), int):
        pass
    return news[0], {key: torch.from_numpy(value) for key, value in news[1].items()}


def test_kills_of_any_process_at_seeded_moments_change_no_bit(start, tmp_path):
    chance, kills, runs, reached = random.Random(0), 0, 0, 0
    while kills < KILLS:
        with start(train, tmp_path, None) as (job, line):
            # It lacks at most the checkpoint that was being written, and the steps after that.
            assert heard(line) >= reached - 6
            heard(line)
            for _ in range(min(chance.randrange(8), KILLS - kills - 1)):
                # Some fall into the recovery from the one before.
                time.sleep(chance.uniform(0, chance.choice([0.03, 1])))
                with suppress(psutil.NoSuchProcess, IndexError):
                    nodes = psutil.Process(job.pid).children()
                    chance.choice([n for n in nodes if n.status() != psutil.STATUS_ZOMBIE]).kill()
                    kills += 1
            while line.poll():
                line.recv()
            heard(line)
            time.sleep(chance.uniform(0, 0.05))
            assert job.is_alive()
            os.kill(job.pid, signal.SIGKILL)
            kills, runs = kills + 1, runs + 1
            with suppress(EOFError, OSError):
                while True:
                    reached = heard(line)
    with start(train, tmp_path, None) as (_, line):
        # The kills may have left no checkpoint, so it takes at least one step.
        assert heard(line) + 1 == heard(line)
        line.send("end")
        steps, state = result_of(line)
    with start(train, None, steps) as (_, line):
        assert_same_bits(state, result_of(line)[1])
    assert steps > 0
    print(f"\n{kills:,} kills, {runs} of them of rank 0, in {steps:,} steps", end="")


def filled(generation):
    model = nn.Sequential(nn.Linear(150, 150), nn.Linear(150, 150))
    for parameter in model.parameters():
        parameter.detach().fill_(generation)
    return model


def opened(model):
    optimizer = torch.optim.SGD(model.parameters())
    return tugline.Pipeline(model, lambda model, x: model(x).mean(), optimizer, stages=1)


def table_at(generation):
    table = tugline.SparseTable(4, 1, "sgd", lr=1, initial_range=0)
    table.push(KEYS, torch.full((len(KEYS), 4), -float(generation)))
    return table


def only_value(*tensors):
    (value,) = torch.cat([torch.as_tensor(t).flatten() for t in tensors]).unique().tolist()
    return value


class Checkpoint:
    """Each kind saves a numbered generation, and reads which one a folder holds, all through."""

    watched = "."

    def save(self, folder, generation):
        with (
            table_at(generation) as table,
            opened(filled(generation).append(tugline.SparseEmbedding(table))) as pipe,
        ):
            pipe.save(folder)

    def read(self, folder):
        with table_at(0) as table:
            with opened(model := filled(0).append(tugline.SparseEmbedding(table))) as pipe:
                pipe.load(folder)
            return only_value(*model.parameters(), table.pull(KEYS))


class Weights(Checkpoint):
    def save(self, folder, generation):
        with opened(filled(generation)) as pipe:
            pipe.save_weights(folder)

    def read(self, folder):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        return only_value(*(load_file(folder / f)[key] for key, f in index["weight_map"].items()))


class Export(Checkpoint):
    def save(self, folder, generation):
        tugline.export(filled(generation), {"input": torch.ones(2, 150)}, folder)

    def read(self, folder):
        with serve(folder) as served:
            output = only_value(ask(served, input=torch.zeros(2, 150))["output"])
        return next(g for g in range(10_000) if output == pytest.approx(150 * g * g + g))


class Table(Checkpoint):
    def save(self, folder, generation):
        with table_at(generation) as table:
            table.save(folder)

    def read(self, folder):
        with tugline.SparseTable.load(folder) as table:
            return only_value(table.pull(KEYS, create=False))


class Delta(Checkpoint):
    """Only a part of the rows follows the generation."""

    def save(self, folder, generation):
        if generation == 1:
            return Table().save(folder, 1)
        with tugline.SparseTable.load(folder) as table:
            table.push(KEYS[:500], table.pull(KEYS[:500]) - generation)
            return table.save(folder, delta=True)

    def read(self, folder):
        with tugline.SparseTable.load(folder) as table:
            assert only_value(table.pull(KEYS[500:], create=False)) == 1
            return only_value(table.pull(KEYS[:500], create=False))


class ClickThroughModel(Checkpoint):
    """A generation is an epoch more, so the job must also have found its checkpoint."""

    watched = "model"

    def save(self, folder, generation):
        job = JOB | {"model": SMALL, "output": str(folder / "model")}
        job |= {"checkpoint": {"dir": str(folder / "saves")}}
        result = attempt("run", base=job, train={"epochs": generation, "threads": 1})
        if result.exit_code != 0:
            raise tugline.CheckpointError(result.output)
        assert generation == 1 or "resuming" in result.output or "already" in result.output

    def read(self, folder):
        tugline.Predictor(folder / "model").close()
        return read_model(folder / "model").manifest.epochs


class ClickThroughCheckpoint(ClickThroughModel):
    watched = "saves"


KINDS = Checkpoint, Weights, Export, Table, Delta, ClickThroughModel, ClickThroughCheckpoint


@pytest.fixture
def logs(tmp_path):
    with chdir(tmp_path):
        for name in ("train.csv", "test.csv"):
            write(tmp_path / name, log(256, 0))
        yield


def save(line, kind, folder, generation):
    torch.set_num_threads(1)
    kind().save(folder, generation)
    line.recv()


def entries_of(folder):
    return {Path(top, name) for top, _, names in os.walk(folder) for name in names}


def is_lock(path):
    return path.name == ".tugline-lock"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("logs")
def test_kill_9_during_a_save_leaves_the_old_contents_or_the_new(start, tmp_path, kind):
    chance, folder, generation, undone = random.Random(0), tmp_path / "saved", 1, 0
    kind().save(folder, generation)
    for _ in range(KILLS_OF_EACH_SAVE):
        before = entries_of(folder / kind.watched)
        with start(save, kind, folder, generation + 1) as (saver, _):
            while all(map(is_lock, entries_of(folder / kind.watched) - before)):
                assert saver.is_alive()
            time.sleep(chance.uniform(0, chance.choice([0.002, 0.02])))
        found = kind().read(folder)
        assert found in (generation, generation + 1)
        undone += found == generation
        generation += 2
        kind().save(folder, generation)
        assert kind().read(folder) == generation
        # That save has also removed what the killed one left.
        assert kind is Delta or len(entries_of(folder / kind.watched)) <= 2 * len(before)
    assert undone > 0 or not IS_FULL
    print(f"\n{kind.__name__}: {KILLS_OF_EACH_SAVE} kills, {undone} before the switch", end="")


def save_each(line, kind, folder, generations):
    torch.set_num_threads(1)
    for generation in generations:
        kind().save(folder, generation)
    line.send("done")


@pytest.mark.parametrize("kind", KINDS[:4])
def test_saves_of_two_processes_to_one_folder_take_turns(start, tmp_path, kind):
    with (
        start(save_each, kind, tmp_path, range(1, 8)) as (_, first),
        start(save_each, kind, tmp_path, range(11, 18)) as (_, second),
    ):
        assert heard(first) == heard(second) == "done"
    assert kind().read(tmp_path) in (7, 17)


def test_a_child_that_is_forked_during_a_save_holds_no_lock(tmp_path, monkeypatch):
    def fork(path):
        if not children:
            children.append(os.fork() or time.sleep(170) or os._exit(0))

    children = []
    monkeypatch.setattr("tugline._storage.folder.sync", fork)
    Table().save(tmp_path, 1)
    try:
        Table().save(tmp_path, 2)
        assert os.waitpid(children[0], os.WNOHANG) == (0, 0)
    finally:
        os.kill(children[0], signal.SIGKILL)
        os.waitpid(children[0], 0)


@pytest.fixture
def small_disk(tmp_path, processes):
    """A file system of 4 MiB, in a mount namespace that ends with its process."""
    (mount := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=4m none "$0" && echo mounted && exec sleep 7200'
    apart = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], check=False).returncode:
        pytest.skip("it cannot make a mount namespace")
    holder = processes.start(*apart, "sh", "-c", script, mount)
    assert holder.stdout.readline() == "mounted\n"
    return Path(f"/proc/{holder.pid}/root{mount}")


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.usefixtures("logs")
def test_a_full_disk_is_named_and_leaves_the_old_contents_or_the_new(small_disk, kind):
    folder, filler, refusals = small_disk / "saved", small_disk / "filler", 0
    kind().save(folder, 1)
    needed = shutil.disk_usage(small_disk).used
    for generation, turn in zip(itertools.count(2, 2), range(FILLINGS)):
        room = 2 * needed * turn // (FILLINGS - 1)
        filler.write_bytes(bytes(max(shutil.disk_usage(small_disk).free - room, 0)))
        try:
            kind().save(folder, generation)
            allowed = [generation]
        except tugline.CheckpointError as error:
            assert "No space left on device" in " ".join(str(error).split())  # noqa: PT017
            allowed, refusals = [generation - 1, generation], refusals + 1
        assert kind().read(folder) in allowed
        filler.unlink()
        kind().save(folder, generation + 1)
        assert kind().read(folder) == generation + 1
    assert 0 < refusals < FILLINGS
    print(f"\n{kind.__name__}: {refusals} of {FILLINGS} saves met a full disk", end="")
