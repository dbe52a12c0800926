#pragma once

#include <vector>

#include "messages/ctr.pb.h"
#include "runtime/ctr/pass_builder.h"

namespace tugline {

/// Returns the GPU memory that one pass may use, which is the same for all workers. It leaves room
/// for the dense model and the next pass, and throws a CONFIG error if nothing is left. `gpus` has
/// an entry for each worker, and the first worker must be in this process.
GpuBudget gpu_budget_for_pass(const pb::OpenWorker& setup, const std::vector<pb::GpuInfo>& gpus);

}  // namespace tugline
