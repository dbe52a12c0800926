import os
import runpy
import signal
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import torch

from covering import covering_cases
from gpus import cuda_gpu, gpu, simulated_gpu  # noqa: F401  (fixtures)
from namespaces import Network
from nodes import SECRET, Processes


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run every case of every test")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "covering(strength=1): without --long, only enough cases run to have each value of each "
        "parameter or, with a strength of 2, each pair of values",
    )
    config.addinivalue_line("markers", "first(count): without --long, only so many cases run")
    config.addinivalue_line("markers", "long: it runs only with --long")
    startup = Path(__file__).with_name("startup")
    folders = [str(startup), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # This process has started without that folder's sitecustomize.
    runpy.run_path(str(startup / "sitecustomize.py"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("long"):
        return
    by_test, dropped = defaultdict(list), set()
    for item in items:
        by_test[item.function].append(item)
    for cases in by_test.values():
        kept = [] if cases[0].get_closest_marker("long") else cases
        if kept and (marker := cases[0].get_closest_marker("covering")):
            chosen = covering_cases([case.callspec.params for case in cases], *marker.args)
            kept = [cases[index] for index in chosen]
        if marker := cases[0].get_closest_marker("first"):
            kept = kept[: marker.args[0]]
        dropped |= set(cases) - set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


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
