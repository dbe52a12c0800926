#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/ctr/example_stream.h"
#include "runtime/ctr/worker_pass.h"

namespace tugline {

/// Whole global batches, whose rows fit the workers' caches.
struct Pass {
  std::vector<WorkerPass> workers;
  int64_t steps = 0;
  /// The distinct ones.
  size_t keys = 0;
  /// These three are in the order in which the examples run.
  std::vector<float> labels = {};
  std::vector<float> weights = {};
  std::vector<std::string> ids = {};
  /// The number under which its parts have gone to the workers' GPUs.
  uint64_t staged = 0;
};

/// Of one worker's part of a pass.
struct PartSizes {
  int64_t rows = 0;
  int64_t examples = 0;
  int64_t step_bytes = 0;
  /// These three are the most in any one step.
  int64_t keys = 0;
  int64_t wanted = 0;
  int64_t served = 0;
};

/// What a worker's part of a pass may take on its GPU.
struct GpuRoom {
  int64_t bytes;
  std::function<int64_t(const PartSizes&)> bytes_of;
};

struct PassLimits {
  int workers;
  /// For each worker. Those of a short global batch go to the first workers.
  int batch_size;
  /// In all its copies.
  size_t bytes_for_a_row;
  /// A pass ends with the batch that reaches either.
  size_t bytes;
  int64_t steps;
  /// A guess, which spares some growing.
  size_t expected_keys = 0;
  /// A pass ends before the batch that might not fit.
  std::optional<GpuRoom> gpu = {};
};

/// It has no steps once the stream has ended, or `stop` is set.
/// Throws a CONFIG error if one batch alone does not fit a GPU.
Pass build_pass(ExampleStream& stream, const PassLimits& limits, const std::atomic<bool>& stop);

}  // namespace tugline
