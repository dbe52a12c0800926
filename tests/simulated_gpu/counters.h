#pragma once

#include <cstdint>

namespace tugline::simulated {

/// These are in the order of `Counts` in tests/python/gpus.py.
enum Counter {
  kKernels,
  kCaptures,
  kReplays,
  kHostSyncs,
  kNcclSends,
  kNcclCollectives,
  kBytesToHost,
  kKernelsBesideReductions,
  kCounters
};

void count(Counter counter, uint64_t amount = 1);

}  // namespace tugline::simulated

/// This process's counters. If `SIMULATED_GPU_STATS` names a folder, they are also a file there
/// that is named after the pid, and so outlast a process that is killed.
extern "C" uint64_t* simulated_gpu_counts();
