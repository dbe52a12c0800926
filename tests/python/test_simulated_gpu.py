"""The counters of the simulated GPU. Its checks are tested in tests/simulated_gpu."""

import subprocess

from gpus import LIBRARY


def test_counts_reach_the_test_from_another_process(simulated_gpu):
    assert not any(simulated_gpu.counts())
    tests = "--gtest_filter=*.ReplaysAGraph*:*.NcclMovesAndSums"
    subprocess.run([LIBRARY.with_name("simulated_gpu_tests"), tests], check=True)
    counts = simulated_gpu.counts()
    assert (counts.captures, counts.replays) == (1, 3)
    assert (counts.nccl_sends, counts.nccl_collectives) == (1, 8)
    assert counts.bytes_to_host > 2 * 800_000
