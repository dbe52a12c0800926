#pragma once

#include <vector>

#include "messages/task.pb.h"
#include "runtime/ir/ops.h"

/// Data parallelism: each replica's copy of a program, and the buckets of their all-reduces.
namespace tugline {

/// Gives the program's tasks the ids that they have in that replica.
pb::RankProgram in_replica(pb::RankProgram program, int replica);

/// Packs variables into buckets. `sums` come in the order in which a run completes them.
pb::Reduction plan_reduction(const Variables& variables, const std::vector<int>& sums,
                             const std::vector<int>& copies);

}  // namespace tugline
