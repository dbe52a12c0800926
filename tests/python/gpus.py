"""Fixtures that give a test its GPUs: simulated ones (tests/simulated_gpu), or the machine's."""

import ctypes
import os
import struct
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import tugline  # noqa: F401  (the simulator must bind to the runtime that tugline has loaded)

LIBRARY = Path(__file__).parents[2] / "build/tests/simulated_gpu/libsimulated_gpu.so"


class Counts(NamedTuple):
    kernels: int  # launched one by one, and so not in a replay
    captures: int
    replays: int
    host_syncs: int  # calls that block: item, synchronize, and blocking copies either way
    nccl_sends: int
    nccl_collectives: int
    bytes_to_host: int
    kernels_beside_reductions: int  # launched while an all-reduce may still be under way

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class SimulatedGpus:
    simulated = True

    def __init__(self, monkeypatch, folder):
        assert LIBRARY.exists(), f"{LIBRARY} is missing; `./dev test` builds it"
        self._monkeypatch = monkeypatch
        self._folder = folder
        library = ctypes.CDLL(str(LIBRARY))
        # The most that this process has held since the last call.
        self.peak_bytes = library.simulated_gpu_peak_bytes
        self.peak_bytes.restype = ctypes.c_uint64
        counters = library.simulated_gpu_counts
        counters.restype = ctypes.POINTER(ctypes.c_uint64 * len(Counts._fields))
        self._own = counters().contents
        self._own_at_start = Counts(*self._own)
        monkeypatch.setenv("TUGLINE_GPU_LIBRARY", str(LIBRARY))
        monkeypatch.setenv("SIMULATED_GPU_STATS", str(folder))
        self.set_count(4)

    def set_count(self, count):
        """For this process, and for those that start from now on."""
        self.count = count
        self._monkeypatch.setenv("SIMULATED_GPUS", str(count))

    def limit_bytes(self, most):
        self._monkeypatch.setenv("SIMULATED_GPU_BYTES", str(most))

    def counts(self):
        """Since the test began, summed over this process and all that it has started."""
        rows = [Counts(*self._own) - self._own_at_start]
        for file in self._folder.iterdir():
            if file.name != str(os.getpid()) and (data := file.read_bytes()):
                rows.append(struct.unpack(f"{len(Counts._fields)}Q", data))
        return Counts(*map(sum, zip(*rows, strict=True)))


class RealGpus:
    simulated = False

    def __init__(self, monkeypatch):
        monkeypatch.delenv("TUGLINE_GPU_LIBRARY", raising=False)
        self.count = torch.cuda.device_count()


@pytest.fixture
def simulated_gpu(monkeypatch, tmp_path_factory):
    return SimulatedGpus(monkeypatch, tmp_path_factory.mktemp("gpu_counts"))


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    if request.param == "simulated":
        return request.getfixturevalue("simulated_gpu")
    return request.getfixturevalue("cuda_gpu")


@pytest.fixture
def cuda_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("this machine has no CUDA GPU")
    return RealGpus(monkeypatch)
