"""A lost node is reported soon, with its signal and what it did and wrote last."""

import os
import resource
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from layers import ON_A_NODE, ON_THE_CALLER, around
from models import MLP
from nodes import ending, free_port, stop
from reference import pipeline, sgd
from tugline import Cluster, NodeError

pytestmark = pytest.mark.timeout(90)
BATCH = MLP.batches(1)[0]


@contextmanager
def pipeline_to_crash(case=MLP, **keywords):
    model = case.model()
    pipe = pipeline(model, case.loss_fn, sgd(model.parameters()), **{"timeout": 1000} | keywords)
    try:
        for node in pipe.nodes[1:]:
            resource.prlimit(node.pid, resource.RLIMIT_CORE, (0, 0))
        pipe.step(BATCH)
        yield pipe
    finally:
        with pytest.warns(UserWarning, match="nothing was written back"):
            pipe.close()


def report_of(pipe, within=2):
    began = time.monotonic()
    try:
        while True:
            pipe.step(BATCH)
    except NodeError as error:
        assert time.monotonic() - began < within
        return str(error)


def write_to_stderr_of(pid, text):
    Path(f"/proc/{pid}/fd/2").write_bytes(text)


def callback(work):
    """A layer that calls `work` in Python, on the rank that holds it."""

    class Calling(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            values = x.numpy().copy()
            work()
            return torch.from_numpy(values)

        @staticmethod
        def backward(_, dy):
            return dy

    return around(lambda _, x: Calling.apply(x))


def test_sigkill_leaves_the_step_the_task_and_lines_that_the_log_did_not_show(capfd):
    with pipeline_to_crash(stages=3) as pipe:
        pipe.step(BATCH)
        os.kill(pipe.nodes[1].pid, signal.SIGKILL)
        first, heading, *lines = report_of(pipe).splitlines()
    assert first.startswith(f"rank 1 (pid {pipe.nodes[1].pid} on {pipe.nodes[1].host}")
    assert "was killed by SIGKILL" in first
    assert heading == "Its last log lines:"
    assert lines[0].startswith("  [carrier] linked to 2 peers")
    assert lines[-1].startswith("  had begun step 2, and last ran ")
    assert capfd.readouterr().err == ""


def test_an_abort_in_a_kernel_leaves_its_message_and_its_task(tmp_path, capfd):
    trigger = str(tmp_path / "now")

    def abort_when_told():
        if os.path.exists(trigger):  # noqa: PTH110
            os.write(2, b"free(): invalid pointer \xff\n")
            os.abort()

    with pipeline_to_crash(callback(abort_when_told), **ON_A_NODE) as pipe:
        Path(trigger).touch()
        report = report_of(pipe)
    assert "was killed by SIGABRT" in report
    assert "\n  free(): invalid pointer \\xff\n" in report
    assert report.endswith("had begun step 2, and was running forward.1 on micro-batch 0")
    assert "free(): invalid pointer" in capfd.readouterr().err


@pytest.mark.parametrize("how", [signal.SIGSEGV, signal.SIGTERM, signal.SIGKILL])
def test_a_node_of_another_host_names_its_signal_and_sends_its_lines(processes, how):
    address = f"127.0.0.1:{free_port()}"
    other, lost = (processes.node(address, host=host) for host in "bc")
    with pipeline_to_crash(stages=3, cluster=Cluster(address)) as pipe:
        write_to_stderr_of(lost.pid, b"chatter\n" * 1000 + b"its last line\n")
        if how == signal.SIGKILL:
            time.sleep(1)  # That leaves only what has gone with a heartbeat.
        lost.send_signal(how)
        report = report_of(pipe)
    assert report.startswith(f"rank 2 (pid {lost.pid} on c) ")
    assert f"was killed by {how.name}" in report
    assert "\n  chatter\n  its last line\n  had begun step " in report
    assert len(report.splitlines()) <= 15
    assert ending(lost) == (-how, "chatter\n" * 1000 + "its last line\n")
    assert how.name in ending(other)[1]


def test_a_death_is_reported_while_rank_0_is_in_a_long_kernel(tmp_path):
    hold, entered = str(tmp_path / "hold"), str(tmp_path / "entered")

    def wait_while_held():
        while Path(hold).exists():
            Path(entered).touch()
            time.sleep(0.01)

    def kill_once_entered():
        while not Path(entered).exists():
            time.sleep(0.01)
        os.kill(pipe.nodes[1].pid, signal.SIGKILL)

    with pipeline_to_crash(callback(wait_while_held), **ON_THE_CALLER) as pipe:
        Path(hold).touch()
        threading.Thread(target=kill_once_entered, daemon=True).start()
        release = threading.Timer(10, Path(hold).unlink)
        release.start()
        try:
            assert "was killed by SIGKILL" in report_of(pipe)
        finally:
            release.cancel()
            Path(hold).unlink(missing_ok=True)


def test_a_stopped_node_is_reported_at_the_timeout_with_its_lines():
    with pipeline_to_crash(timeout=1) as pipe:
        stop(pipe.nodes[1].pid)
        report = report_of(pipe, within=1.7)
    assert "has been silent for 1 s" in report
    assert "had begun step 1" in report


def test_the_first_of_two_deaths_is_the_one_reported():
    with pipeline_to_crash(stages=3) as pipe:
        os.kill(pipe.nodes[2].pid, signal.SIGKILL)
        time.sleep(0.5)
        os.kill(pipe.nodes[1].pid, signal.SIGTERM)
        for _ in range(2):
            report = report_of(pipe)
            assert report.startswith("rank 2 ")
            assert report.count("Its last log lines") == 1
