#pragma once

#include <vector>

#include "runtime/train/replicas.h"

namespace tugline {

/// Adds the uses of another program of the same step. Where its ops come in another order, all of
/// a task's gathers go first, because a replica that waits for one may hold a gradient back.
void merge_uses(ReplicaUses& uses, const ReplicaUses& other);

/// Packs one task's uses into buckets, and adds their variables to `program`. Each gather starts
/// when the ops reach the one before it.
void plan_buckets(int64_t task, const std::vector<ReplicaUse>& uses,
                  const StatePlacement& placement, pb::RankProgram& program);

}  // namespace tugline
