#include "runtime/collective/group_ranks.h"

#include <algorithm>
#include <numeric>

namespace tugline {

std::vector<int> group_ranks(const pb::Connect& plan, DeviceMesh::Axis axis) {
  const DeviceMesh mesh = DeviceMesh::of_ranks(plan.nodes_size(), std::max(plan.replicas(), 1),
                                               std::max(plan.group_size(), 1));
  return mesh.group(plan.rank(), axis);
}

std::vector<int> worker_ranks(const pb::Connect& plan) {
  if (plan.rank() >= plan.workers()) return {plan.rank()};
  std::vector<int> ranks(plan.workers());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::set<int> collective_peers(const pb::Connect& plan) {
  std::set<int> peers;
  for (const auto& ranks : {group_ranks(plan, DeviceMesh::Axis::kReplica),
                            group_ranks(plan, DeviceMesh::Axis::kTensor), worker_ranks(plan)})
    peers.insert(ranks.begin(), ranks.end());
  peers.erase(plan.rank());
  return peers;
}

}  // namespace tugline
