#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "messages/cluster.pb.h"

namespace tugline {

inline constexpr std::chrono::milliseconds kHeartbeatInterval{250};

/// Whether a peer that has missed so many heartbeats counts as lost. Silence is counted in beats
/// and not by the clock, so a process that was itself suspended does not wake up and blame its
/// peers.
bool is_overdue(int missed_beats, std::chrono::duration<double> timeout);

/// Tracks a job's nodes and their heartbeats. Rank 0 joins first. The others have provisional
/// ranks until `finalize_ranks`.
class Membership {
 public:
  Membership(int size, std::chrono::duration<double> timeout);

  /// Throws a NODE error that tells the node why it has no place.
  int join(pb::Join node);
  void leave(int rank) { silent_ticks_.at(rank).reset(); }
  /// Assigns the final ranks to the nodes that have joined, and returns the provisional rank of
  /// each. The job has no other ranks from then on.
  std::vector<int> finalize_ranks();

  int size() const { return static_cast<int>(nodes_.size()); }
  int missing() const;
  /// Such as "2 are missing".
  std::string describe_missing() const;
  /// Such as "1 of 3 nodes has joined (pid 71 on node2); 2 are missing". Rank 0 is not counted.
  std::string describe_progress() const;
  /// By rank.
  const std::vector<pb::Join>& nodes() const { return nodes_; }
  std::chrono::duration<double> timeout() const { return timeout_; }

  void record_heartbeat(int rank) { silent_ticks_.at(rank) = 0; }
  /// Call once for each heartbeat interval.
  std::optional<pb::Failure> tick();

  /// The NODE failure that says that `rank` is gone.
  pb::Failure lost(int rank, const std::string& cause) const;

 private:
  int free_rank_for(const pb::Join& node) const;

  std::chrono::duration<double> timeout_;
  std::vector<pb::Join> nodes_;
  /// None for a rank that is free.
  std::vector<std::optional<int>> silent_ticks_;
};

}  // namespace tugline
