#pragma once

#include <vector>

#include "messages/fleet.pb.h"
#include "messages/pipeline.pb.h"
#include "runtime/compiler/cost/cost.h"

namespace tugline {

/// Simulates one run of a checked graph, with the cost model's time for each task. `programs` hold
/// the bodies of its tasks, in any grouping. Each loop counts once. `optimizer` says how much state
/// the updates keep.
pb::CostEstimate estimate_cost(const pb::TaskGraph& graph, int ranks,
                               const std::vector<pb::RankProgram>& programs,
                               Processor processor = Processor::kCpu,
                               const pb::Optimizer& optimizer = {});

}  // namespace tugline
