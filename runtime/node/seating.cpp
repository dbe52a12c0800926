#include "runtime/node/seating.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "runtime/base/error.h"
#include "runtime/transport/address.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

bool shares_cores(const pb::Join& one, const pb::Join& other) {
  return one.kernel() == other.kernel() &&
         std::ranges::find_first_of(one.cores(), other.cores()) != one.cores().end();
}

/// Rank 0's host may know only loopback for itself, but the other hosts know better.
std::string interface_of(const std::vector<pb::Join>& nodes, const pb::Join& node) {
  auto is_outward = [](const std::string& ip) { return !ip.empty() && !is_loopback(ip); };
  if (is_outward(node.interface_ip())) return node.interface_ip();
  const auto other = std::ranges::find_if(nodes, is_outward, &pb::Join::coordinator_ip);
  return other != nodes.end() ? other->coordinator_ip() : "127.0.0.1";
}

}  // namespace

std::vector<int> seating_order(const std::vector<pb::Join>& nodes) {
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

void tell_hosts_apart(std::vector<pb::Join>& nodes) {
  const std::vector<pb::Join> as_named = nodes;
  for (pb::Join& node : nodes) {
    const auto first = std::ranges::find(as_named, node.host(), &pb::Join::host);
    if (!shares_memory(*first, node)) node.set_host(node.address());
  }
}

pb::Connect connect_plan(const std::vector<pb::Join>& nodes, int rank, int threads) {
  const pb::Join& node = nodes.at(rank);
  const auto sharers = static_cast<int>(std::ranges::count_if(
      nodes, [&](const pb::Join& other) { return shares_cores(node, other); }));
  pb::Connect plan;
  plan.set_rank(rank);
  plan.mutable_nodes()->Assign(nodes.begin(), nodes.end());
  plan.set_threads(threads > 0 ? threads : std::max(node.cores_size() / std::max(sharers, 1), 1));
  plan.set_spin(sharers * plan.threads() <= node.cores_size());
  plan.set_interface_ip(interface_of(nodes, node));
  return plan;
}

void assign_gpus(std::vector<pb::Connect>& plans, std::optional<int> first) {
  std::map<std::string, int> seated;
  for (pb::Connect& plan : plans) {
    const pb::Join& node = plan.nodes(plan.rank());
    const int place = seated[node.kernel()]++;
    if (node.has_gpu() || first) plan.set_gpu(node.has_gpu() ? node.gpu() : *first + place);
    plan.set_gpu_wraps(!node.has_gpu() && place > 0);
    if (plan.has_gpu() == plans[0].has_gpu()) continue;
    throw Error(pb::Failure::CONFIG, "rank ", plan.has_gpu() ? plan.rank() : 0,
                " is on a GPU, and rank ", plan.has_gpu() ? 0 : plan.rank(),
                " on the CPU; give all the same kind of place");
  }
}

void match_replicas(std::vector<pb::Connect>& plans, int replicas) {
  const size_t stride = plans.size() / replicas;
  for (size_t rank = 0; rank < plans.size(); ++rank) {
    plans[rank].set_replicas(replicas);
    for (size_t peer = rank % stride; peer < plans.size(); peer += stride)
      plans[rank].set_threads(std::min(plans[rank].threads(), plans[peer].threads()));
  }
}

}  // namespace tugline
