#include "runtime/collective/job_groups.h"

#include <numeric>

#include "runtime/collective/any_device.h"
#include "runtime/collective/channel_group.h"
#include "runtime/collective/group_ranks.h"
#include "runtime/collective/link_rendezvous.h"
#include "runtime/collective/nccl.h"
#include "runtime/collective/nccl_sockets.h"
#include "runtime/device/gpu.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

// This is enough for the coordinator to learn that a process has died.
constexpr std::chrono::seconds kDetectionMargin{2};

}  // namespace

JobGroups::JobGroups(CollectiveTransport& transport, const Links& links, std::optional<int> gpu,
                     const std::atomic<bool>& stop)
    : transport_(transport),
      plan_(transport.plan),
      all_(plan_.nodes_size()),
      links_(links),
      gpu_(gpu),
      stop_(stop) {
  std::iota(all_.begin(), all_.end(), 0);
  if (!gpu || all_.size() == 1) return;
  // The ranks of a stage may share a host even if the whole job does not.
  if (nccl_would_bypass_tls(plan_, all_) && plan_.group_size() <= 1) return;
  LinkRendezvous rendezvous(links_to(all_), store_, stop);
  has_nccl_ = prepare_nccl(rendezvous, transport, plan_.nodes_size(), *gpu);
}

bool JobGroups::uses_nccl(const std::vector<int>& ranks) const {
  return has_nccl_ && !nccl_would_bypass_tls(plan_, ranks);
}

std::function<std::unique_ptr<Communicator>()> JobGroups::world_group_factory() {
  if (!uses_nccl()) return nullptr;
  LinkRendezvous rendezvous(links_to(all_), store_, stop_);
  return [id = agree_on_nccl_id(rendezvous, kAll, plan_.rank(), *gpu_), rank = plan_.rank(),
          size = plan_.nodes_size(), gpu = *gpu_]() -> std::unique_ptr<Communicator> {
    return require_gpu(gpu).open_nccl(id, rank, size, gpu);
  };
}

std::unique_ptr<Communicator> JobGroups::replicas() {
  // On the CPU the collectives' thread waits, and it must not spin on the compute threads' cores.
  std::unique_ptr<Communicator> on_host;
  return join(kReplicas, group_ranks(plan_, DeviceMesh::Axis::kReplica), on_host,
              /*spins=*/gpu_ && plan_.spin());
}

std::unique_ptr<Communicator> JobGroups::stage(std::unique_ptr<Communicator>& on_host) {
  return join(kStage, group_ranks(plan_, DeviceMesh::Axis::kTensor), on_host, plan_.spin());
}

std::vector<Link*> JobGroups::links_to(const std::vector<int>& ranks) const {
  std::vector<Link*> others;
  for (const int rank : ranks) {
    if (rank != plan_.rank()) others.push_back(links_.at(rank).get());
  }
  return others;
}

std::unique_ptr<Communicator> JobGroups::join(GroupId group_id, const std::vector<int>& ranks,
                                              std::unique_ptr<Communicator>& on_host, bool spins) {
  on_host = make_channel_group(transport_, ranks, spins);
  if (!gpu_) return std::move(on_host);
  if (!uses_nccl(ranks)) return for_any_device(std::move(on_host), c10::kCPU);
  LinkRendezvous rendezvous(links_to(ranks), store_, stop_);
  return for_any_device(connect_nccl(rendezvous, group_id, on_host->rank(), on_host->size(), *gpu_),
                        device_of(gpu_));
}

pb::Failure replica_failure(const pb::Connect& plan) {
  return node_failure(plan.rank(), plan.nodes(plan.rank()),
                      "cannot reduce with its replicas, though all nodes answer: ");
}

std::chrono::duration<double> loss_detection_timeout(const pb::Connect& plan) {
  return std::chrono::duration<double>(plan.timeout_seconds()) + kDetectionMargin;
}

void wait_for_root_cause(const std::atomic<bool>& stop, std::chrono::duration<double> timeout) {
  const auto began = std::chrono::steady_clock::now();
  while (!stop && std::chrono::steady_clock::now() - began < timeout)
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  if (stop) throw Error(pb::Failure::CANCELLED, "cancelled");
}

}  // namespace tugline
