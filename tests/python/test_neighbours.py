"""A job beside other jobs, beside forked workers, and in a container's small /dev/shm."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, TensorDataset

from models import MLP
from reference import Twins

# Each piece passes 2 MiB between the stages.
WIDE_JOB = """
import shutil, torch
from models import MLP
from reference import assert_trains_like_the_plain_loop
torch.set_num_threads(1)
assert shutil.disk_usage("/dev/shm").total == 4096
assert_trains_like_the_plain_loop(MLP, MLP.batches(2, 1 << 17))
"""


def test_two_jobs_share_a_machine_and_one_outlives_the_other():
    def train(twins):
        for batch in MLP.batches(20):
            twins.step(batch)

    with Twins(MLP) as first:
        with Twins(MLP, stages=3) as second, ThreadPoolExecutor(2) as threads:
            list(threads.map(train, [first, second]))
        train(first)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_data_loader_forks_its_workers_beside_a_pipeline(persistent):
    rows = TensorDataset(*MLP.batches(1, 48)[0])
    forking = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = DataLoader(rows, 12, persistent_workers=persistent, **forking)
    with Twins(MLP) as twins:
        for _ in range(3):
            for batch in loader:
                twins.step(batch)
    assert twins.pipe.steps_done == 12


@pytest.mark.long
def test_a_dev_shm_of_one_page():
    mount = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$@"'
    apart = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], check=False).returncode:
        pytest.skip("this machine allows no mount namespace")
    command = [*apart, sys.executable, "-c", WIDE_JOB]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=150)
