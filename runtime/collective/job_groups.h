#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "messages/cluster.pb.h"
#include "runtime/collective/communicator.h"
#include "runtime/transport/channel.h"
#include "runtime/transport/link.h"

namespace tugline {

/// Creates a job's process groups at start-up, while the links carry no other traffic. All ranks
/// make the same calls, and each waits for the others of its group.
///
/// The groups use NCCL if every rank has a GPU to itself and `tls` allows it. Otherwise they use
/// the job's channels. On GPU ranks, both kinds accept tensors on any device.
class JobGroups {
 public:
  /// Each group's id, under which its NCCL id is published.
  enum GroupId { kAll, kReplicas, kStage };

  JobGroups(CollectiveTransport& transport, const Links& links, std::optional<int> gpu,
            const std::atomic<bool>& stop);

  /// Whether the world group uses NCCL. If it does, every other group does too.
  bool uses_nccl() const { return uses_nccl(all_); }
  /// Returns a function that opens the world NCCL group later, or null if NCCL cannot be used.
  std::function<std::unique_ptr<Communicator>()> world_group_factory();
  /// The data-parallel group: this rank and its counterparts in the other replicas.
  std::unique_ptr<Communicator> replicas();
  /// The tensor-parallel group: the ranks that share this rank's stage. If it uses NCCL, `on_host`
  /// gets a group of the same ranks over the job's channels.
  std::unique_ptr<Communicator> stage(std::unique_ptr<Communicator>& on_host);

 private:
  bool uses_nccl(const std::vector<int>& ranks) const;
  std::vector<Link*> links_to(const std::vector<int>& ranks) const;
  std::unique_ptr<Communicator> join(GroupId group_id, const std::vector<int>& ranks,
                                     std::unique_ptr<Communicator>& on_host, bool spins);

  CollectiveTransport& transport_;
  const pb::Connect& plan_;
  std::vector<int> all_;
  const Links& links_;
  std::optional<int> gpu_;
  const std::atomic<bool>& stop_;
  /// A fast peer's entry for the next group may arrive while this rank waits for the current one.
  std::map<std::string, std::string> store_;
  bool has_nccl_ = false;
};

/// Returns the failure to report when an all-reduce among replicas fails. The caller appends the
/// communicator's own message.
pb::Failure replica_failure(const pb::Connect& plan);

/// How long the coordinator may take to learn that a node is lost.
std::chrono::duration<double> loss_detection_timeout(const pb::Connect& plan);

/// A collective also fails when a peer is lost, and the lost peer is then the root cause. This
/// waits up to `timeout` for the job to end for that reason, and throws CANCELLED if it does.
void wait_for_root_cause(const std::atomic<bool>& stop, std::chrono::duration<double> timeout);

}  // namespace tugline
