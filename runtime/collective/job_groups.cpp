#include "runtime/collective/job_groups.h"

#include "runtime/collective/gloo.h"
#include "runtime/collective/link_rendezvous.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

// Enough for the coordinator to hear that a process has died.
constexpr std::chrono::seconds kTimeToNotice{2};

pb::Failure blame_self(const pb::Connect& plan, const std::string& cause) {
  return node_failure(plan.rank(), plan.nodes(plan.rank()), cause);
}

/// Of `size` ranks that lie `stride` apart.
std::unique_ptr<Communicator> join_group(const pb::Connect& plan, const Links& links, int size,
                                         int stride, const char* others,
                                         const std::atomic<bool>& stop) {
  const int index = plan.rank() / stride % size;
  std::vector<Link*> peers;
  for (int i = 0; i < size; ++i) {
    if (i != index) peers.push_back(links.at(plan.rank() + (i - index) * stride).get());
  }
  try {
    LinkRendezvous rendezvous(std::move(peers), stop);
    return connect_gloo(rendezvous, index, size, plan.interface_ip(), kGlooDialPatience);
  } catch (const std::exception& error) {
    wait_for_a_better_cause(stop, kTimeToNotice);
    throw Error(
        blame_self(plan, cat("cannot connect to ", others, " from ", plan.interface_ip(),
                             ", where Gloo needs ports of its own: ", brief_message(error))));
  }
}

}  // namespace

std::unique_ptr<Reducer> join_replica_group(const pb::Connect& plan, const Links& links,
                                            const std::atomic<bool>& stop) {
  const int stride = plan.nodes_size() / plan.replicas();
  return std::make_unique<Reducer>(
      join_group(plan, links, plan.replicas(), stride, "its replicas", stop),
      time_to_learn_of_a_loss(plan),
      blame_self(plan, "cannot reduce with its replicas, though all nodes answer: "));
}

std::unique_ptr<Communicator> join_stage_group(const pb::Connect& plan, const Links& links,
                                               const std::atomic<bool>& stop) {
  return join_group(plan, links, plan.group_size(), 1, "the ranks that share its stage", stop);
}

std::chrono::duration<double> time_to_learn_of_a_loss(const pb::Connect& plan) {
  return std::chrono::duration<double>(plan.timeout_seconds()) + kTimeToNotice;
}

void wait_for_a_better_cause(const std::atomic<bool>& stop,
                             std::chrono::duration<double> patience) {
  const auto began = std::chrono::steady_clock::now();
  while (!stop && std::chrono::steady_clock::now() - began < patience)
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  if (stop) throw Error(pb::Failure::CANCELLED, "cancelled");
}

}  // namespace tugline
