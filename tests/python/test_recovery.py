import json
import os
import random
import signal
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

import tugline
from models import MLP, RESNET, Case, Transformer, class_loss, sentences
from nodes import TUGLINE, ending, free_port, stop
from reference import assert_same_bits, names_in, pipeline, sgd
from tugline import CheckpointError, NodeError, Recovery

DROPOUT = Case(lambda: Transformer(tied=True, dropout=0.2), sentences, class_loss)


def kill_a_node(choose=lambda nodes: nodes[-1]):
    """Also one that a recovery has only just started."""
    with suppress(psutil.Error, IndexError):
        children = [c for c in psutil.Process().children() if c.name() == "tugline-node"]
        if (node := choose(children)).status() != psutil.STATUS_ZOMBIE:
            node.kill()
            return True
    return False


@pytest.mark.long
def test_twenty_kills_at_random_moments_change_no_bit(tmp_path, caplog):
    """The batch is overwritten, and the rate and a number in the loss change, between steps."""
    settings = {"weight": 1.0, "scale": torch.ones(())}

    def loss_fn(model, batch):
        return DROPOUT.loss_fn(model, batch) * settings["weight"] * settings["scale"]

    def run(goes_on, recovery):
        model, losses, source = DROPOUT.model(), [], DROPOUT.batches(7)
        optimizer = torch.optim.AdamW(model.parameters())
        batch = [tensor.clone() for tensor in source[0]]
        with pipeline(model, loss_fn, optimizer, stages=3, seed=1, recovery=recovery) as pipe:
            while goes_on(step := len(losses)):
                torch._foreach_copy_(batch, source[step % 7])
                settings["weight"] = 1.0 + step // 3 % 2
                settings["scale"].fill_(1 + step % 5 / 10)
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
                losses.append(pipe.step(batch))
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    def kill():
        chance = random.Random(0)
        for _ in range(20):
            # Some fall into a recovery.
            time.sleep(chance.choice([0.05, 0.3, 0.9]) * chance.uniform(0.5, 1.5))
            while not kill_a_node(chance.choice):
                time.sleep(0.01)

    killer = threading.Thread(target=kill)

    def goes_on(step):
        if step == 4:
            killer.start()
        return step <= 4 or killer.is_alive()

    losses, state, moments = run(goes_on, Recovery(tmp_path, every=2, restarts=20))
    expected = run(lambda step: step < len(losses), None)
    assert len(caplog.records) >= 10
    assert losses == expected[0]
    assert_same_bits(state, expected[1])
    for index, entries in moments.items():
        assert_same_bits(entries, expected[2][index])
    assert len(names_in(tmp_path)) == 2


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("make_optimizer", "disturbed"), [(sgd, (0, 2)), (torch.optim.RMSprop, ())]
)
def test_any_call_recovers_and_a_new_pipeline_resumes(tmp_path, make_optimizer, disturbed):
    def run(steps, recovery, disturb=lambda: None):
        model = RESNET.model()
        frozen = model[5].conv2.weight.requires_grad_(False)
        optimizer = make_optimizer(model.parameters())
        with pipeline(model, RESNET.loss_fn, optimizer, stages=2, recovery=recovery) as pipe:
            for step, batch in list(enumerate(RESNET.batches(steps)))[pipe.steps_done :]:
                if step == 2:
                    frozen.mul_(2)
                pipe.step(batch)
                if step in disturbed:
                    disturb()
                    pipe.evaluate(batch)
            disturb()
        return model.state_dict()

    run(4, Recovery(tmp_path, every=3), kill_a_node)
    assert_same_bits(run(6, Recovery(tmp_path, every=3)), run(6, None))


def test_ctrl_c_during_a_replay_loses_no_step(tmp_path):
    def run(recovery):
        model, batches = MLP.model(), MLP.batches(4)
        with pipeline(model, MLP.loss_fn, sgd(model.parameters()), recovery=recovery) as pipe:
            for batch in batches[:3]:
                pipe.step(batch)
            if recovery:
                interrupts = [KeyboardInterrupt]

                def interrupt_once():
                    if interrupts:
                        raise interrupts.pop()

                pipe._core._calls.insert(-1, interrupt_once)
                kill_a_node()
                with pytest.raises(KeyboardInterrupt):
                    pipe.step(batches[3])
                assert pipe.steps_done == 3
            pipe.step(batches[3])
        return model.state_dict()

    assert_same_bits(run(Recovery(tmp_path)), run(None))


def test_it_gives_up_when_its_restarts_are_used(tmp_path):
    model, batch = MLP.model(), MLP.batches(1)[0]
    recovery = Recovery(tmp_path, restarts=1)
    pipe = pipeline(model, MLP.loss_fn, sgd(model.parameters()), recovery=recovery, timeout=1)
    pipe.step(batch)
    stop(first := pipe.nodes[1].pid)
    pipe.step(batch)
    assert pipe.nodes[1].pid != first
    os.kill(pipe.nodes[1].pid, signal.SIGKILL)
    with pytest.raises(NodeError, match=r"SIGKILL.*all 1 restarts are used up") as caught:
        pipe.step(batch)
    assert caught.value.rank == 1
    with pytest.warns(UserWarning, match=r"nothing was written back"):
        pipe.close()


def test_a_checkpoint_that_cannot_be_written_is_told_and_training_goes_on(tmp_path):
    model, batch = MLP.model(), MLP.batches(1)[0]
    (tmp_path / "step-000000001").write_text("in the way")
    recovery = Recovery(tmp_path, every=1)
    with pipeline(model, MLP.loss_fn, sgd(model.parameters()), recovery=recovery) as pipe:
        with pytest.raises(CheckpointError, match=r"cannot save .*step-000000001"):  # noqa: PT012
            for _ in range(3):
                pipe.step(batch)
        kill_a_node()
        pipe.step(batch)
    assert (tmp_path / "step-000000001").read_text() == "in the way"
    with pytest.raises(CheckpointError, match=r"not a folder that can be written"):
        pipeline(
            model,
            MLP.loss_fn,
            sgd(model.parameters()),
            recovery=Recovery(tmp_path / "step-000000001"),
        )


def test_in_a_cluster_the_others_come_back_and_a_new_node_takes_the_place(tmp_path, processes):
    def run(disturb, **keywords):
        model = MLP.model()
        with pipeline(model, MLP.loss_fn, sgd(model.parameters()), stages=3, **keywords) as pipe:
            for step, batch in enumerate(MLP.batches(6)):
                disturb(step)
                pipe.step(batch)
        return model.state_dict()

    def disturb(step):
        if step == 3:
            nodes[0].kill()
            nodes[0].wait()
            threading.Timer(0.5, lambda: nodes.append(processes.node(address, host="c"))).start()

    address = f"127.0.0.1:{free_port()}"
    nodes = [processes.node(address, host=host) for host in "ab"]
    cluster = tugline.Cluster(address, join_timeout=30)
    state = run(disturb, cluster=cluster, recovery=Recovery(tmp_path / "saved", every=2))
    assert [ending(node)[0] for node in nodes[1:]] == [0, 0]
    assert_same_bits(state, run(lambda step: None))


ENTRY = """
import os, time, torch
from torch.utils.data import DataLoader

def build(log):
    rows = torch.tensor([[float(n) for n in line.split()] for line in open("rows.txt")])
    layers = torch.nn.Linear(2, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return {
        "model": model,
        "loss_fn": lambda model, b: (model(b[:, :2]) - b[:, 2:]).square().mean(),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "batches": DataLoader(rows, batch_size=4, shuffle=True, num_workers=1),
        "count": lambda batch: time.sleep(os.path.exists("slow") / 5) or open(log, "a").write("."),
    }
"""
JOB = """
kind = "pipeline"
entry = "entry.py:build"
steps = 30
stages = 2
seed = 1
numerics = "exact"
micro_batches = 2
output = "weights"
[checkpoint]
dir = "saved"
every = 4
keep = 3
[args]
log = "log.txt"
"""


@pytest.mark.long
def test_a_job_saves_on_sigterm_resumes_at_its_place_and_minds_its_data(tmp_path, processes):
    def start(name, *flags):
        folder = tmp_path / name
        if not folder.exists():
            folder.mkdir()
            (folder / "entry.py").write_text(ENTRY)
            (folder / "job.toml").write_text(JOB)
            (folder / "rows.txt").write_text("".join(f"{n} {n % 3} {n % 5}\n" for n in range(28)))
            (folder / ("slow" if name == "job" else "fast")).touch()
        return processes.start(TUGLINE, "run", folder / "job.toml", *flags)

    def weights(name):
        (file,) = (tmp_path / name / "weights").glob("*.safetensors")
        return load_file(file)

    undisturbed, job = start("undisturbed"), start("job")
    while not (tmp_path / "job/saved/step-000000008").exists():
        assert job.poll() is None, ending(job)
        time.sleep(0.02)
    # As Slurm does: the node and the DataLoader's worker get it too.
    for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children()]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    status, output = ending(job)
    assert status == 143, output
    assert "restarting" not in output
    stopped = int(output.split("stopped by SIGTERM after step ")[1].split(";")[0])

    (tmp_path / "job/slow").unlink()
    status, output = ending(start("job", "--report", tmp_path / "report.json"))
    assert status == 0, output
    assert f"resuming after step {stopped}," in output
    assert f"trained {30 - stopped} steps" in output
    assert "warning" not in output
    assert json.loads((tmp_path / "report.json").read_text())["train"]["steps"] == 30
    assert ending(undisturbed)[0] == 0
    assert_same_bits(weights("job"), weights("undisturbed"))
    assert (names_in(tmp_path / "job/saved")) == [f"step-{n:09}" for n in (24, 28, 30)]

    (tmp_path / "job/rows.txt").write_text("1 2 3\n")
    finished, changed = start("undisturbed"), start("job")
    status, output = ending(finished)
    assert (status, "trained nothing" in output) == (0, True)
    status, output = ending(changed)
    assert status == 1
    assert "the data file rows.txt has changed" in output
