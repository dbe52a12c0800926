#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/ctr/example_stream.h"
#include "runtime/ctr/worker_pass.h"

namespace tugline {

/// A run of global batches whose embedding rows fit the workers' caches together.
struct Pass {
  std::vector<WorkerPass> workers;
  int64_t steps = 0;
  /// The number of distinct keys.
  size_t keys = 0;
  /// These three are in the order in which the examples run.
  std::vector<float> labels = {};
  std::vector<float> weights = {};
  std::vector<std::string> ids = {};
  /// The number under which its parts were prefetched to the workers' GPUs.
  uint64_t prefetched = 0;
};

/// The sizes of one worker's part of a pass.
struct PartSizes {
  int64_t rows = 0;
  int64_t examples = 0;
  int64_t step_bytes = 0;
  /// These three are the maxima over its steps.
  int64_t keys = 0;
  int64_t requested = 0;
  int64_t served = 0;
};

/// The GPU memory that a worker's part of a pass may use, and how to estimate its use.
struct GpuBudget {
  int64_t bytes;
  std::function<int64_t(const PartSizes&)> bytes_of;
};

struct PassLimits {
  int workers;
  /// The local batch size. The examples of a short global batch go to the first workers.
  int batch_size;
  /// This includes all copies of the row.
  size_t bytes_for_a_row;
  /// A pass ends with the batch that reaches either.
  size_t bytes;
  int64_t steps;
  /// An estimate, which saves some rehashing.
  size_t expected_keys = 0;
  /// A pass ends before the batch that might not fit.
  std::optional<GpuBudget> gpu = {};
};

/// The pass has no steps once the stream has ended, or `stop` is set.
/// Throws a CONFIG error if one batch alone does not fit a GPU.
Pass build_pass(ExampleStream& stream, const PassLimits& limits, const std::atomic<bool>& stop);

}  // namespace tugline
