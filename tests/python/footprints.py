"""What a process holds, for the tests that look for leaks."""

import ctypes
import gc
import os
from pathlib import Path
from typing import NamedTuple

import psutil


class Footprint(NamedTuple):
    kibibytes: int
    descriptors: int
    threads: int
    shared_mappings: int


def footprint(pid):
    if pid == os.getpid():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return Footprint(
        sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")),
        psutil.Process(pid).num_fds(),
        int(status["Threads"]),
        Path(f"/proc/{pid}/maps").read_text().count("memfd:tugline"),
    )
