#pragma once

#include <future>
#include <optional>
#include <string>
#include <thread>

#include "actors/system/rank_context.h"

namespace tugline {

/// Joins a rank context to a coordinator in another process, and keeps in touch with that on a
/// thread which runs no kernels. It ends the rank context when the job is over.
class HeartbeatClient {
 public:
  /// `address` is for messages. The heartbeat client of a node that rank 0 has started beats until
  /// rank 0 leaves, however long it is silent or whatever fails: rank 0 kills that node when it
  /// must.
  HeartbeatClient(RankContext& context, pb::Join node, std::string address, bool is_child,
                  std::chrono::duration<double> timeout);
  HeartbeatClient(const HeartbeatClient&) = delete;
  HeartbeatClient& operator=(const HeartbeatClient&) = delete;
  ~HeartbeatClient();

  /// Blocks until the job is over for this node. None if it has ended in order.
  std::optional<pb::Failure> await_end() { return ended_.get(); }

  /// After `await_end`: the job has failed, and rank 0 will open another.
  bool is_recalled() const { return is_recalled_; }

 private:
  std::optional<pb::Failure> beat();
  pb::Failure coordinator_lost(const std::string& cause) const;

  RankContext& context_;
  pb::Join node_;
  std::string address_;
  bool is_child_;
  std::chrono::duration<double> timeout_;
  bool is_recalled_ = false;
  caf::scoped_actor self_;
  std::future<std::optional<pb::Failure>> ended_;
};

}  // namespace tugline
