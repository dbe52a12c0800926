#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "messages/cluster.pb.h"
#include "runtime/collective/reducer.h"
#include "runtime/transport/channel.h"
#include "runtime/transport/link.h"

namespace tugline {

/// The groups that a job's ranks form as they connect, while their links carry nothing else. All
/// ranks make the same calls, and each waits for the others of its group.
///
/// They are NCCL's if every rank has a GPU to itself, and `tls` allows it. Otherwise they use the
/// job's channels. On GPUs, both kinds take tensors from any device.
class JobGroups {
 public:
  /// The ids of their rings.
  enum Ring { kAll, kReplicas, kStage };

  JobGroups(CollectiveTransport& transport, const Links& links, std::optional<int> gpu,
            const std::atomic<bool>& stop);

  /// For the group of all ranks, and so for each other one.
  bool uses_nccl() const { return uses_nccl(all_); }
  /// What opens the NCCL group of all ranks at any later time. Null if there can be none.
  std::function<std::unique_ptr<Communicator>()> opener_of_all();
  /// The rank's counterparts in the other replicas.
  std::unique_ptr<Communicator> replicas();
  /// The ranks that share its stage.
  std::unique_ptr<Communicator> stage();

 private:
  bool uses_nccl(const std::vector<int>& ranks) const;
  std::vector<Link*> links_to(const std::vector<int>& ranks) const;
  std::unique_ptr<Communicator> join(Ring ring, const std::vector<int>& ranks, bool spins);

  CollectiveTransport& transport_;
  const pb::Connect& plan_;
  std::vector<int> all_;
  const Links& links_;
  std::optional<int> gpu_;
  const std::atomic<bool>& stop_;
  /// A quick peer's note for the next group may come during the wait for this one's.
  std::map<std::string, std::string> notes_;
  bool has_nccl_ = false;
};

/// The failure of a rank whose replicas do not answer. The group's own message is to be appended.
pb::Failure replica_breakdown(const pb::Connect& plan);

/// How long the coordinator may take to learn that a node is lost.
std::chrono::duration<double> time_to_learn_of_a_loss(const pb::Connect& plan);

/// A collective also fails when a peer is lost, which is then the cause to report. This throws
/// CANCELLED if the job ends within `patience`.
void wait_for_a_better_cause(const std::atomic<bool>& stop, std::chrono::duration<double> patience);

}  // namespace tugline
