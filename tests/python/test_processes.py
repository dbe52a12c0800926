"""A job as the system sees it: who may start one, what it costs and what it leaves behind."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from torch import nn

from models import MLP, regression_loss
from reference import pipeline, sgd, without_progress
from resident import peak_mebibytes

ROOT = Path(__file__).parents[2]
QUICKSTART = ROOT / "examples" / "quickstart.py"

OPEN = """
import torch, tugline
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
pipe = tugline.Pipeline(model, lambda m, x: m(x).square().mean(), optimizer, stages=3)
pipe.step(torch.ones(8, 4))
print(*(node.pid for node in pipe.nodes[1:]), flush=True)
"""
TRAIN_FOR_EVER = OPEN + "while True: pipe.step(torch.ones(8, 4))"


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
        env=os.environ | environment,
    )


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(pids):
    deadline = time.monotonic() + 10
    while not all(map(is_gone, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return all(map(is_gone, pids))


def test_the_readmes_script_has_no_main_guard_and_runs_quietly():
    assert QUICKSTART.read_text() in (ROOT / "README.md").read_text()
    done = python(QUICKSTART)
    assert float(done.stdout.removeprefix("loss ")) < 0.5
    assert without_progress(done.stderr) == ""


@pytest.mark.long
def test_python_dash_c_that_never_closes_with_logs_on():
    done = python("-c", OPEN, TUGLINE_LOG="debug")
    assert wait_until_gone([int(pid) for pid in done.stdout.split()])
    lines = [re.search(r"\[rank (\d)\] \[(\w+)\]", line) for line in done.stderr.splitlines()]
    assert all(lines)
    assert {line.groups() for line in lines} >= {("0", "coordinator"), ("2", "carrier")}


@pytest.mark.long
def test_a_notebook_survives_its_stop_button():
    manager, client = start_new_kernel(startup_timeout=60)
    try:

        def run(code):
            return client.execute_interactive(code, timeout=90)["content"]["status"]

        assert run(OPEN) == "ok"
        manager.interrupt_kernel()
        assert run("pipe.step(torch.ones(8, 4)); pipe.close(); assert pipe.steps_done == 2") == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.first(1)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_end_of_the_caller_leaves_nothing_behind(ending):
    files_before = set(Path("/dev/shm").iterdir())
    with subprocess.Popen(
        [sys.executable, "-c", TRAIN_FOR_EVER],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as caller:
        try:
            nodes = [int(pid) for pid in caller.stdout.readline().split()]
            assert len(nodes) == 2
            os.killpg(caller.pid, ending)
            assert caller.wait(30) == -ending
        finally:
            caller.kill()
        assert wait_until_gone(nodes)
    assert set(Path("/dev/shm").iterdir()) <= files_before


def test_an_idle_job_sleeps_and_listens_nowhere():
    model = MLP.model()
    with pipeline(model, MLP.loss_fn, sgd(model.parameters())) as pipe:
        pipe.step(MLP.batches()[0])
        processes = [psutil.Process(node.pid) for node in pipe.nodes]

        def cpu_seconds():
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before = cpu_seconds()
        time.sleep(3)
        assert cpu_seconds() - before < 0.02 * 3

        sockets = [each for process in processes for each in process.net_connections()]
        assert {(each.status, each.laddr.ip) for each in sockets} == {("ESTABLISHED", "127.0.0.1")}
        secret = processes[1].environ()["TUGLINE_SECRET"]
        assert len(secret) == 64
        assert secret not in " ".join(processes[1].cmdline())


@pytest.mark.long
def test_closed_pipelines_leave_no_threads_descriptors_or_mappings():
    def footprint():
        model = MLP.model()
        with pipeline(model, MLP.loss_fn, sgd(model.parameters())) as pipe:
            pipe.step(MLP.batches()[0])
        assert "memfd:tugline" not in Path("/proc/self/maps").read_text()
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    # A thread that has been joined is still listed for a moment. A leak would grow each time.
    threads, descriptors = zip(*(footprint() for _ in range(7)), strict=True)
    assert min(threads[4:]) <= min(threads[1:4])
    assert len(set(descriptors[1:])) == 1


def middle_stage_peak_mebibytes(schedule, micro_batches):
    """Each piece of one row makes 4 MiB in each of the wide layers."""
    wide = [nn.Tanh() for _ in range(4)]
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 256), *wide, nn.Linear(256, 1), nn.Tanh())
    keywords = {"split": ["1", "7"], "schedule": schedule, "micro_batches": micro_batches}
    with pipeline(model, regression_loss, sgd(model.parameters()), **keywords) as pipe:
        for _ in range(2):
            pipe.step((torch.ones(micro_batches, 4096, 1),) * 2)
        return peak_mebibytes(pipe.nodes[1].pid)


@pytest.mark.long
def test_activation_memory_under_1f1b_does_not_grow_with_the_pieces():
    few = middle_stage_peak_mebibytes("1f1b", 4)
    assert middle_stage_peak_mebibytes("1f1b", 32) < few + 20
    assert middle_stage_peak_mebibytes("zero_bubble", 32) < few + 40
    # This shows that the measure would see it.
    assert middle_stage_peak_mebibytes("gpipe", 32) > few + 100
