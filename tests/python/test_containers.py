"""Jobs under what schedulers impose: CPU quotas, thread counts, stops and few descriptors."""

import os
import re
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import tugline
from nodes import ending, free_port
from tugline._base.native import NODE_PROGRAM, core
from tugline._cluster import ranks

# In a mount namespace, where files of ours stand for the kernel's account of its cgroups.
THREADS = """
import os, subprocess, sys, torch, tugline
from pathlib import Path
from tugline._base.native import core
from tugline._cluster.ranks import callers_threads, job_options

mounts = f"1 1 0:1 / {Path.cwd()} rw - cgroup2 cgroup rw"
for name, text in [("cgroup", "0::/pod/box"), ("mountinfo", mounts)]:
    Path(name).write_text(text + "\\n")
    if subprocess.run(["mount", "--bind", name, f"/proc/{os.getpid()}/{name}"]).returncode:
        sys.exit(77)
Path("pod/box").mkdir(parents=True)

def show(**keywords):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    tugline.Pipeline(model, lambda m, x: m(x).sum(), optimizer, stages=1, **keywords).close()
    server = core.ParameterServerJob(job_options(1, 1, 30))
    print("worker", server.default_threads([0], 0), "predictor", callers_threads(), flush=True)
    server.close()

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
torch.set_num_threads(2)
show()
Path("pod/cpu.max").write_text("150000 100000")
show()
show(threads=2)
Path("pod/cpu.max").write_text("max 100000")
os.environ["OMP_NUM_THREADS"] = "1"
show()
"""


@pytest.mark.long
def test_default_threads_obey_a_quota_and_omp_num_threads(processes, tmp_path):
    apart = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], check=False).returncode:
        pytest.skip("this machine allows no mount namespace")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core leaves nothing to limit")
    command = [*apart, sys.executable, "-c", THREADS]
    job = processes.start(*command, cwd=tmp_path, TUGLINE_LOG="info", OMP_NUM_THREADS=None)
    status, output = ending(job, 120)
    if status == 77:
        pytest.skip("this kernel allows no mounts in /proc")
    assert status == 0, output
    assert re.findall(r"with (\d+) threads", output)[::2] == ["2", "1", "2", "1"]
    shown = re.findall(r"worker (\d+) predictor (\d+)", output)
    # A predictor follows torch's own count, which the script has set.
    assert shown == [("2", "2"), ("1", "1"), ("1", "1"), ("1", "2")]


@pytest.fixture
def node_script(tmp_path, monkeypatch):
    """Has jobs start their nodes through a shell script that begins with some commands."""

    def use(commands):
        script = tmp_path / "node"
        script.write_text(f'#!/bin/sh\n{commands}\nexec "{NODE_PROGRAM}" "$@"\n')
        script.chmod(0o700)
        monkeypatch.setattr(ranks, "NODE_PROGRAM", str(script))

    return use


def two_ranks(timeout=30):
    return core.ParameterServerJob(ranks.job_options(2, 1, timeout))


def test_a_node_that_is_stopped_as_it_starts_is_named_after_the_timeout(node_script, tmp_path):
    node_script(f"echo $$ > {tmp_path}/pid; kill -STOP $$")
    with pytest.raises(tugline.NodeError, match="stopped or stuck for 1 s while the job") as caught:
        two_ranks(timeout=1)
    pid = int((tmp_path / "pid").read_text())
    assert f"rank 1 (pid {pid} " in str(caught.value)
    assert not psutil.pid_exists(pid)


def test_a_node_may_take_longer_than_the_timeout_to_load(node_script):
    node_script("for _ in $(seq 30); do sleep 0.05; done")
    two_ranks(timeout=1).close()


@contextmanager
def descriptors_left(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest = [os.dup(0) for _ in range(count + 1)]
    for each in lowest:
        os.close(each)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest[-1], before[1]))
    try:
        yield lowest[-1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("shards", [0, 3])
def test_a_job_with_few_descriptors_works_or_names_the_limit(shards):
    for left in range(100):
        with descriptors_left(left) as limit:
            try:
                with tugline.SparseTable(2, shards or 1, processes=shards > 0) as table:
                    assert table.pull([1, 2, 3]).shape == (3, 2)
                return
            except tugline.ConfigError as error:
                refusal = str(error)
        assert refusal.startswith("out of file descriptors: rank 0 ")
        assert f"may have {limit} open files (RLIMIT_NOFILE)" in refusal
    pytest.fail("no limit was enough")


@pytest.mark.parametrize("limit", [5, 12, 24])
def test_a_node_with_few_descriptors_names_the_limit(processes, limit):
    command = ["sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh", NODE_PROGRAM]
    status, output = ending(processes.start(*command, "--join", f"127.0.0.1:{free_port()}"))
    assert status == 2
    assert "out of file descriptors" in output
    assert f"may have {limit} open files" in output


def test_rank_0_learns_that_its_node_has_no_descriptors(node_script):
    node_script("ulimit -n 16")
    with pytest.raises(tugline.NodeError, match=r"(?s)rank 1 .*out of file descriptors"):
        two_ranks()
