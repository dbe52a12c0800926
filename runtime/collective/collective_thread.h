#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "messages/cluster.pb.h"
#include "runtime/collective/collective_stream.h"
#include "runtime/collective/communicator.h"

namespace tugline {

/// The `CollectiveStream` of a CPU rank.
class CollectiveThread final : public CollectiveStream {
 public:
  /// When the group fails, usually a node has died, and the coordinator will name it and set
  /// `stop`. If that does not happen within `grace`, `fallback_failure` is thrown, with the group's
  /// message appended. `group` and `stop` must outlive this object.
  CollectiveThread(Communicator& group, const std::atomic<bool>& stop,
                   std::chrono::duration<double> grace, pb::Failure fallback_failure);
  /// Does not wait for the peers.
  ~CollectiveThread() override;

  void enqueue(std::function<void()> work) override;
  size_t pending() const override;
  void wait(size_t count) override;

 private:
  void serve();

  Communicator& group_;
  const std::atomic<bool>& stop_;
  std::chrono::duration<double> grace_;
  pb::Failure fallback_failure_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  /// The first may be running.
  std::deque<std::function<void()>> queue_;
  bool is_stopping_ = false;
  std::optional<pb::Failure> failure_;
  std::thread thread_;
};

}  // namespace tugline
