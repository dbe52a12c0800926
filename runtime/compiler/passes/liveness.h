#pragma once

#include "messages/task.pb.h"
#include "runtime/schedule/topology.h"

namespace tugline {

/// Fills in each body's `frees`. A variable is freed by the task that all its other users precede
/// in the graph, if there is one. A loop's Cond frees what the loop uses.
void plan_liveness(pb::RankProgram& program, const Topology& topology);

}  // namespace tugline
