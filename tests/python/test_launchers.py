"""`tugline run` under torchrun, and with the variables of Slurm and PaddlePaddle."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from nodes import TUGLINE, ending, free_port
from tugline import ConfigError
from tugline._cluster import launched
from tugline._cluster.launchers import Launch, find_launch

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TESTS = Path(__file__).parent

SCRIPT = """
import os
import sys
import torch
import models
from reference import assert_trains_like_the_plain_loop

torch.set_num_threads(1)
for index in range(2):
    twins = assert_trains_like_the_plain_loop(models.regression(models.mlp), stages=None)
    print("trained on", [node.pid for node in twins.pipe.nodes], sys.argv[1:])
    if index == 0 and "RANK" in os.environ:
        # The child runs to the script's end, and must neither dismiss the nodes nor report.
        if os.fork() == 0:
            break
        assert os.wait()[1] == 0 and not os.path.exists("report.json")
print("OMP_NUM_THREADS is", os.environ.get("OMP_NUM_THREADS"))
"""
ENTRY = """
import torch

def build():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [torch.ones(4, 3)] * 3
    return dict(model=model, loss_fn=lambda m, x: m(x).mean(), optimizer=optimizer, batches=batches)
"""
JOB = 'kind = "pipeline"\nentry = "entry.py:build"\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    for name, text in {"script.py": SCRIPT, "entry.py": ENTRY, "job.toml": JOB}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def slurm(rank, port):
    return {
        "SLURM_PROCID": rank,
        "SLURM_NTASKS": 2,
        "SLURM_LOCALID": 0,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": port,
        "TUGLINE_HOST": f"host{rank}",
    }


def paddle(rank, port):
    return {
        "PADDLE_TRAINER_ID": rank,
        "PADDLE_TRAINERS_NUM": 2,
        "PADDLE_TRAINER_ENDPOINTS": f"127.0.0.1:{port},127.0.0.2:{port}",
        "PADDLE_CURRENT_ENDPOINT": f"127.0.0.{rank + 1}:{port}",
        "TUGLINE_HOST": f"host{rank}",
    }


def on_two_ranks(processes, folder, variables, *arguments):
    port = free_port()
    ranks = [
        processes.start(TUGLINE, "run", *arguments, cwd=folder, **variables(rank, port))
        for rank in (1, 0)
    ][::-1]
    return ranks, [ending(rank, 120) for rank in ranks]


def test_torchrun_runs_a_script_once_and_its_pipelines_on_all_ranks(processes, folder):
    place = ["--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "tugline", "run", "--report=report.json", "script.py", "--rate", "3"]
    unset = {"TUGLINE_SECRET": None, "OMP_NUM_THREADS": None}
    torchrun = processes.start(*TORCHRUN, *place, *command, cwd=folder, **unset)
    status, output = ending(torchrun, 150)
    assert status == 0, output
    first, second = (line for line in output.splitlines() if line.startswith("trained on"))
    assert first == second
    assert first.endswith("] ['--rate', '3']")
    assert first.count(",") == 2 + 1
    assert "OMP_NUM_THREADS is None" in output


def test_a_thread_count_of_1_that_torchrun_was_given_is_kept(processes, monkeypatch):
    agent = processes.start(
        sys.executable, "-uc", "import time; print(); time.sleep(60)", OMP_NUM_THREADS=1
    )
    agent.stdout.readline()
    monkeypatch.setattr(os, "getppid", lambda: agent.pid)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    launched._drop_torchruns_thread_count()
    assert os.environ["OMP_NUM_THREADS"] == "1"


# The first agent counts its task's failure as a restart. The second only follows it.
FAILS_AT_FIRST = """
if mkdir $TUGLINE_HOST.tried; then
  [ $TUGLINE_HOST = host1 ] && exec sleep 60
  until [ -d host1.tried ]; do sleep 0.05; done
  exit 1
fi
echo "restart count $TORCHELASTIC_RESTART_COUNT"
exec "$@"
"""


@pytest.mark.long
def test_two_torchruns_whose_restart_counts_differ_run_a_job_file(processes, folder):
    place = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    place += ["--local-addr=127.0.0.1", "--max-restarts=1", "--no-python"]
    command = ["sh", "-c", FAILS_AT_FIRST.replace("$", "$$"), "sh", TUGLINE, "run", "job.toml"]
    command += ["--report", "report.json"]
    agents = [
        processes.start(*TORCHRUN, *place, *command, cwd=folder, TUGLINE_HOST=f"host{i}")
        for i in range(2)
    ]
    endings = [ending(agent, 150) for agent in agents]
    assert [status for status, _ in endings] == [0, 0], endings
    assert "restart count 1" in endings[0][1]
    assert "restart count 0" in endings[1][1]
    assert "has joined" in endings[0][1] + endings[1][1]
    assert json.loads((folder / "report.json").read_text())["train"]["steps"] == 3


def test_a_rank_never_takes_the_port_of_an_earlier_attempt():
    store = TCPStore("127.0.0.1", 0, is_master=True)
    leader = Launch("torchrun", 0, 2, 0, True, "127.0.0.1", store.port, port_is_a_store=True)
    with launched._publishing_port(leader, 1111):
        store.wait(["tugline/offer/1"])
    with ThreadPoolExecutor(1) as thread:
        port = thread.submit(launched._await_port, replace(leader, rank=1), 30)
        with pytest.raises(TimeoutError):
            port.result(0.2)
        with launched._publishing_port(leader, 2222):
            assert port.result(30) == 2222


@pytest.mark.first(1)
@pytest.mark.parametrize("variables", [slurm, paddle])
def test_the_variables_of_other_launchers(processes, folder, variables):
    ranks, (leader, node) = on_two_ranks(processes, folder, variables, "job.toml")
    assert (leader[0], node[0]) == (0, 0), (leader, node)
    assert f"pid {ranks[1].pid} on host1 has joined" in leader[1]
    assert "trained 3 steps" in leader[1]
    assert "trained" not in node[1]


@pytest.mark.long
def test_when_rank_0_cannot_start_the_others_exit_with_1(processes, folder):
    (folder / "job.toml").write_text(JOB + "stages = 3\n")
    _, (leader, node) = on_two_ranks(processes, folder, slurm, "job.toml")
    assert leader == (2, "tugline: job.toml: Slurm has started 2 ranks, and the job needs 3\n")
    assert node[0] == 1
    assert "has failed" in node[1]


@pytest.mark.long
def test_a_job_file_waits_for_its_cluster(processes, folder):
    address = f"127.0.0.1:{free_port()}"
    (folder / "job.toml").write_text(f'{JOB}[cluster]\nlisten = "{address}"\ntls = true\n')
    job = processes.start(TUGLINE, "run", "job.toml", cwd=folder)
    node = processes.node(address, host="b")
    status, output = ending(job)
    assert status == 0, output
    assert f"pid {node.pid} on b has joined" in output
    assert ending(node)[0] == 0


def test_a_script_without_a_launcher(processes, folder):
    flags = ["--report", "report.json", "--trace", "trace.json"]
    status, output = ending(processes.start(TUGLINE, "run", "script.py", *flags, cwd=folder))
    assert status == 0, output
    assert json.loads((folder / "report.json").read_text())["train"]["steps"] > 0
    assert "forward.0" in str(json.loads((folder / "trace.json").read_text()))


@pytest.mark.long
def test_a_scripts_error_shows_its_own_lines(processes, folder):
    (folder / "script.py").write_text("1 / 0\n")
    status, output = ending(processes.start(TUGLINE, "run", "script.py", cwd=folder))
    assert status == 1
    assert output.splitlines()[1] == '  File "script.py", line 1, in <module>'


SRUN = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "41"}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("n1", "n1"),
        ("gpu[07-09,12],login", "gpu07"),
        ("a,b[1-2]", "a"),
        ("r[1,3]n[02-04]", "r1n02"),
    ],
)
def test_slurms_lists_of_hosts(hosts, first):
    launch = find_launch(SRUN | {"SLURM_JOB_NODELIST": hosts})
    assert (launch.rank, launch.size, launch.local_rank, launch.host) == (5, 8, 1, first)


def test_the_innermost_launcher_counts():
    inner = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m", "MASTER_PORT": "9"}
    launch = find_launch(SRUN | inner)
    assert (launch.rank, launch.size, launch.host, launch.port) == (1, 2, "m", 9)
    assert find_launch(SRUN | inner | {"TUGLINE_COORDINATOR": "[::1]:8"}).host == "::1"


@pytest.mark.parametrize(
    "environment", [{}, {"RANK": "0", "WORLD_SIZE": "1"}, SRUN | {"ENVIRONMENT": "BATCH"}]
)
def test_a_process_that_is_alone(environment):
    assert find_launch(environment) is None


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "rank 2 of only 2"),
        (SRUN, "set TUGLINE_COORDINATOR"),
        ({"PADDLE_TRAINER_ID": "0", "PADDLE_TRAINER_ENDPOINTS": "a,b"}, "ENDPOINTS: 'a' is not"),
    ],
)
def test_variables_that_cannot_be_used(environment, message):
    with pytest.raises(ConfigError, match=message):
        find_launch(environment)
