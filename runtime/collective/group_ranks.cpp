#include "runtime/collective/group_ranks.h"

#include <algorithm>

namespace tugline {
namespace {

/// The run of `size` ranks, `stride` apart, that holds `rank`.
std::vector<int> strided_ranks(int rank, int size, int stride) {
  const int first = rank - rank / stride % size * stride;
  std::vector<int> ranks(size);
  for (int i = 0; i < size; ++i) ranks[i] = first + i * stride;
  return ranks;
}

}  // namespace

std::vector<int> replica_ranks(const pb::Connect& plan) {
  const int replicas = std::max(plan.replicas(), 1);
  return strided_ranks(plan.rank(), replicas, plan.nodes_size() / replicas);
}

std::vector<int> stage_ranks(const pb::Connect& plan) {
  return strided_ranks(plan.rank(), std::max(plan.group_size(), 1), 1);
}

std::vector<int> worker_ranks(const pb::Connect& plan) {
  return strided_ranks(plan.rank(), plan.rank() < plan.workers() ? plan.workers() : 1, 1);
}

std::set<int> collective_peers(const pb::Connect& plan) {
  std::set<int> peers;
  for (const auto& ranks : {replica_ranks(plan), stage_ranks(plan), worker_ranks(plan)})
    peers.insert(ranks.begin(), ranks.end());
  peers.erase(plan.rank());
  return peers;
}

}  // namespace tugline
