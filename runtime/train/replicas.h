#pragma once

#include <cstddef>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/ir/ops.h"

/// What differs from one copy of a pipeline to the next, and what they do together.
namespace tugline {

/// The pieces of a step that one replica takes.
struct Share {
  size_t first;
  size_t count;
};

/// Neighbours stay together, and no replica has more than an earlier one.
Share share_of(size_t pieces, int replica, int replicas);

/// With the ids that its tasks have there.
pb::RankProgram in_replica(pb::RankProgram program, int replica);

/// Packs variables into buckets. `sums` come in the order in which a run completes them.
pb::Reduction plan_reduction(const Variables& variables, const std::vector<int>& sums,
                             const std::vector<int>& copies);

}  // namespace tugline
