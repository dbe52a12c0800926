#pragma once

#include <future>
#include <optional>
#include <string>

#include "actors/system/rank_context.h"

namespace tugline {

/// Joins a rank to a coordinator in another process, and sends it heartbeats from a thread that
/// runs no kernels. It ends the rank when the job is over.
class HeartbeatClient {
 public:
  /// `address` is for error messages. A child of rank 0 sends heartbeats until rank 0 leaves, even
  /// after a failure or a long silence, because rank 0 kills its children when it must.
  HeartbeatClient(RankContext& context, pb::Join node, std::string address, bool is_child,
                  std::chrono::duration<double> timeout);
  HeartbeatClient(const HeartbeatClient&) = delete;
  HeartbeatClient& operator=(const HeartbeatClient&) = delete;
  ~HeartbeatClient();

  /// Blocks until the job is over for this node. Returns none if it has ended normally.
  std::optional<pb::Failure> await_end() { return ended_.get(); }
  bool has_ended_within(std::chrono::milliseconds timeout) const {
    return ended_.wait_for(timeout) == std::future_status::ready;
  }

  /// After `await_end`: the job has failed, and rank 0 will open another.
  bool job_restarts() const { return job_restarts_; }

 private:
  std::optional<pb::Failure> beat();
  pb::Failure coordinator_lost(const std::string& cause) const;

  RankContext& context_;
  pb::Join node_;
  std::string address_;
  bool is_child_;
  std::chrono::duration<double> timeout_;
  bool job_restarts_ = false;
  caf::scoped_actor self_;
  std::future<std::optional<pb::Failure>> ended_;
};

}  // namespace tugline
