#include "runtime/rank/rank_assignment.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

#include "runtime/base/error.h"
#include "runtime/collective/device_mesh.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

bool shares_cores(const pb::Join& one, const pb::Join& other) {
  return one.kernel() == other.kernel() &&
         std::ranges::find_first_of(one.cores(), other.cores()) != one.cores().end();
}

/// A set of cores or a quota, and how many workers share it.
struct CpuPool {
  double cpus;
  int sharers;
};

/// Returns the node's cores, and then each of its quotas.
std::vector<CpuPool> cpu_pools(const std::vector<pb::Join>& nodes, const std::vector<int>& workers,
                               const pb::Join& node) {
  auto pool = [&](double cpus, const auto& shares) {
    const auto sharers =
        std::ranges::count_if(workers, [&](int rank) { return shares(nodes.at(rank)); });
    return CpuPool{cpus, std::max(static_cast<int>(sharers), 1)};
  };
  std::vector pools{
      pool(node.cores_size(), [&](const pb::Join& other) { return shares_cores(node, other); })};
  for (const auto& quota : node.cpu_quotas()) {
    pools.push_back(pool(quota.second, [&](const pb::Join& other) {
      return other.kernel() == node.kernel() && other.cpu_quotas().contains(quota.first);
    }));
  }
  return pools;
}

/// A thread that spins yields its core to whoever wants it, but the quota that it burns is gone. So
/// under a quota it needs one CPU to spare, for the caller and the network, unless the cores run
/// out before the quota can.
bool may_spin(const std::vector<CpuPool>& pools, int threads) {
  const CpuPool& cores = pools.front();
  auto has_room = [&](const CpuPool& quota) {
    const bool is_idle = quota.cpus >= cores.cpus && quota.sharers <= cores.sharers;
    return is_idle || quota.sharers * threads + 1 <= quota.cpus;
  };
  return cores.sharers * threads <= cores.cpus &&
         std::all_of(pools.begin() + 1, pools.end(), has_room);
}

}  // namespace

std::vector<int> assign_ranks(const std::vector<pb::Join>& nodes) {
  std::vector<int> order(nodes.size());
  std::iota(order.begin(), order.end(), 0);
  if (std::ranges::all_of(nodes, &pb::Join::has_rank)) return order;
  std::ranges::stable_sort(order.begin() + 1, order.end(), {}, [&](int index) {
    const pb::Join& node = nodes[index];
    // By length first, so that 10.0.0.9 comes before 10.0.0.10.
    return std::tuple(node.launcher_rank(), node.address().size(), node.address(), node.host(),
                      node.local_rank());
  });
  for (auto first = order.begin(); first != order.end();) {
    const pb::Join& leader = nodes[*first];
    first = std::stable_partition(first, order.end(),
                                  [&](int index) { return shares_memory(nodes[index], leader); });
  }
  return order;
}

void disambiguate_hosts(std::vector<pb::Join>& nodes) {
  const std::vector<pb::Join> as_named = nodes;
  for (pb::Join& node : nodes) {
    const auto first = std::ranges::find(as_named, node.host(), &pb::Join::host);
    if (!shares_memory(*first, node)) node.set_host(node.address());
  }
}

int default_threads(const std::vector<pb::Join>& nodes, const std::vector<int>& workers, int rank) {
  const pb::Join& node = nodes.at(rank);
  double share = node.cores_size();
  for (const auto& [cpus, sharers] : cpu_pools(nodes, workers, node))
    share = std::min(share, cpus / sharers);
  if (node.has_max_threads()) {
    const auto in_process = static_cast<double>(std::ranges::count(workers, rank));
    share = std::min(share, node.max_threads() / in_process);
  }
  return std::max(static_cast<int>(share), 1);
}

pb::Connect connect_plan(const std::vector<pb::Join>& nodes, int rank, int threads) {
  const pb::Join& node = nodes.at(rank);
  std::vector<int> ranks(nodes.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  pb::Connect plan;
  plan.set_rank(rank);
  plan.mutable_nodes()->Assign(nodes.begin(), nodes.end());
  plan.set_threads(threads > 0 ? threads : default_threads(nodes, ranks, rank));
  plan.set_spin(may_spin(cpu_pools(nodes, ranks, node), plan.threads()));
  return plan;
}

RankShare least_share(const std::vector<pb::Join>& nodes, int threads) {
  std::vector<int> ranks(nodes.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  RankShare least{.threads = std::numeric_limits<int>::max(),
                  .ranks_per_host = static_cast<int>(nodes.size()),
                  .memory_bytes = std::numeric_limits<uint64_t>::max()};
  for (const int rank : ranks) {
    const pb::Join& node = nodes[rank];
    const int own = threads > 0 ? threads : default_threads(nodes, ranks, rank);
    const auto on_host = static_cast<int>(std::ranges::count_if(
        nodes, [&](const pb::Join& other) { return shares_memory(node, other); }));
    least.threads = std::min(least.threads, own);
    for (const auto& [cpus, sharers] : cpu_pools(nodes, ranks, node))
      least.oversubscription = std::max(least.oversubscription, sharers * own / cpus);
    least.ranks_per_host = std::min(least.ranks_per_host, on_host);
    least.memory_bytes = std::min(least.memory_bytes, node.memory_bytes() / on_host);
  }
  return least;
}

void assign_gpus(std::vector<pb::Connect>& plans, std::optional<int> first) {
  std::map<std::string, int> ranks_on_machine;
  for (pb::Connect& plan : plans) {
    const pb::Join& node = plan.nodes(plan.rank());
    const int local_rank = ranks_on_machine[node.kernel()]++;
    if (node.has_gpu() || first) plan.set_gpu(node.has_gpu() ? node.gpu() : *first + local_rank);
    plan.set_gpu_wraps(!node.has_gpu() && local_rank > 0);
    if (plan.has_gpu() == plans[0].has_gpu()) continue;
    throw Error(pb::Failure::CONFIG, "rank ", plan.has_gpu() ? plan.rank() : 0,
                " is on a GPU, and rank ", plan.has_gpu() ? 0 : plan.rank(),
                " on the CPU; give all the same kind of place");
  }
}

void match_replicas(std::vector<pb::Connect>& plans, int replicas) {
  const DeviceMesh mesh = DeviceMesh::of_ranks(static_cast<int>(plans.size()), replicas);
  for (int rank = 0; rank < mesh.ranks(); ++rank) {
    plans[rank].set_replicas(replicas);
    for (const int peer : mesh.group(rank, DeviceMesh::Axis::kReplica))
      plans[rank].set_threads(std::min(plans[rank].threads(), plans[peer].threads()));
  }
}

}  // namespace tugline
