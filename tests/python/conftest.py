import signal

import psutil
import pytest
import torch

from gpus import cuda_gpu, gpu, simulated_gpu  # noqa: F401  (fixtures)
from namespaces import Network
from nodes import SECRET, Processes


@pytest.fixture(autouse=True)
def one_thread_and_no_stray_nodes():
    torch.set_num_threads(1)
    yield
    assert [c for c in psutil.Process().children() if c.name() == "tugline-node"] == []


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell ignores SIGINT in its background jobs, and Python inherits that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def processes(monkeypatch, tmp_path):
    monkeypatch.setenv("TUGLINE_SECRET", SECRET)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with Processes() as started:
        yield started


@pytest.fixture
def network(processes):
    try:
        made = Network(3)
    except OSError as error:
        pytest.skip(f"no network namespaces: {error}")
    # The nodes go first, so that nothing on a host is left waiting for them.
    with made, processes:
        yield made
