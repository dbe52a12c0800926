"""Measures how fast this process's cores read from memory."""

import time
from collections.abc import Callable

import numpy as np
import torch

# Far more than any cache holds.
BYTES = 2**30


class Bandwidth:
    """Keeps the best rate of several ways to read, since the best differs between CPUs."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        # NumPy asks for huge pages.
        values = torch.from_numpy(np.ones(BYTES // 4, np.float32))
        vectors = [torch.ones(width) for width in (1024, 16384)]
        self._ways: list[Callable[[], object]] = [
            values.sum,
            lambda: values[: len(values) // 2].dot(values[len(values) // 2 :]),
            lambda: values.view(-1, 1024).mv(vectors[0]),
            lambda: values.view(-1, 16384).mv(vectors[1]),
            lambda: values.view(-1, 16, 16384).sum(1),
        ]
        self.bytes_per_second = 0.0

    def take_turn(self) -> None:
        for read in self._ways:
            start = time.perf_counter()
            read()
            rate = BYTES / (time.perf_counter() - start)
            self.bytes_per_second = max(self.bytes_per_second, rate)
