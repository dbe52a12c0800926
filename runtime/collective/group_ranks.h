#pragma once

#include <set>
#include <vector>

#include "messages/cluster.pb.h"

/// The ranks of the groups that `plan.rank()` is in. Each list is sorted, and includes that rank.
namespace tugline {

/// Its counterparts in all replicas.
std::vector<int> replica_ranks(const pb::Connect& plan);
/// Those that share its stage.
std::vector<int> stage_ranks(const pb::Connect& plan);
/// Those with a click-through worker, if it has one.
std::vector<int> worker_ranks(const pb::Connect& plan);

/// The others of all these groups. No two of the groups have another rank in common.
std::set<int> collective_peers(const pb::Connect& plan);

}  // namespace tugline
