#include "runtime/collective/job_groups.h"

#include "runtime/collective/any_device.h"
#include "runtime/collective/gloo.h"
#include "runtime/collective/link_rendezvous.h"
#include "runtime/collective/nccl.h"
#include "runtime/device/gpu.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

// Enough for the coordinator to hear that a process has died.
constexpr std::chrono::seconds kTimeToNotice{2};

pb::Failure blame_self(const pb::Connect& plan, const std::string& cause) {
  return node_failure(plan.rank(), plan.nodes(plan.rank()), cause);
}

}  // namespace

JobGroups::JobGroups(const pb::Connect& plan, const Links& links, std::optional<int> gpu,
                     const std::atomic<bool>& stop)
    : plan_(plan), links_(links), gpu_(gpu), stop_(stop) {
  if (!gpu || plan.nodes_size() == 1) return;
  LinkRendezvous rendezvous(peers(plan.nodes_size(), 1), notes_, stop);
  uses_nccl_ = have_a_gpu_each(rendezvous, kAll, plan.rank(), plan.nodes_size(), *gpu);
}

std::function<std::unique_ptr<Communicator>()> JobGroups::opener_of_all() {
  if (!uses_nccl_) return nullptr;
  LinkRendezvous rendezvous(peers(plan_.nodes_size(), 1), notes_, stop_);
  return [id = agree_on_nccl_id(rendezvous, kAll, plan_.rank(), *gpu_), rank = plan_.rank(),
          size = plan_.nodes_size(), gpu = *gpu_]() -> std::unique_ptr<Communicator> {
    return require_gpu(gpu).open_nccl(id, rank, size, gpu);
  };
}

std::unique_ptr<Communicator> JobGroups::replicas() {
  return join(kReplicas, plan_.replicas(), plan_.nodes_size() / plan_.replicas(), "its replicas");
}

std::unique_ptr<Communicator> JobGroups::stage() {
  return join(kStage, plan_.group_size(), 1, "the ranks that share its stage");
}

/// The others of `size` ranks that lie `stride` apart.
std::vector<Link*> JobGroups::peers(int size, int stride) const {
  const int index = plan_.rank() / stride % size;
  std::vector<Link*> others;
  for (int i = 0; i < size; ++i) {
    if (i != index) others.push_back(links_.at(plan_.rank() + (i - index) * stride).get());
  }
  return others;
}

std::unique_ptr<Communicator> JobGroups::join(Ring ring, int size, int stride, const char* others) {
  const int index = plan_.rank() / stride % size;
  LinkRendezvous rendezvous(peers(size, stride), notes_, stop_);
  if (uses_nccl_)
    return for_any_device(connect_nccl(rendezvous, ring, index, size, *gpu_), device_of(gpu_));
  try {
    auto group = connect_gloo(rendezvous, index, size, plan_.interface_ip(), kGlooDialPatience);
    return gpu_ ? for_any_device(std::move(group), c10::kCPU) : std::move(group);
  } catch (const std::exception& error) {
    wait_for_a_better_cause(stop_, kTimeToNotice);
    throw Error(
        blame_self(plan_, cat("cannot connect to ", others, " from ", plan_.interface_ip(),
                              ", where Gloo needs ports of its own: ", brief_message(error))));
  }
}

pb::Failure replica_breakdown(const pb::Connect& plan) {
  return blame_self(plan, "cannot reduce with its replicas, though all nodes answer: ");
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
