#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/collective/bucket_countdown.h"

namespace tugline {

/// All-reduces a rank's buckets with its replicas, on its own thread. The compute thread calls it.
///
/// Every rank reduces all buckets in order in every run, even in a run that fails. That keeps the
/// replicas' collectives matched.
class Reducer {
 public:
  /// When the group fails, usually a node has died, and the coordinator will name it. If that does
  /// not happen within `grace`, `fallback_failure` is thrown, with the group's message appended.
  Reducer(std::unique_ptr<Communicator> group, std::chrono::duration<double> grace,
          pb::Failure fallback_failure);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  /// Does not wait for the replicas.
  ~Reducer();

  /// Call this only between runs.
  void plan(const pb::RankProgram& program, State& state);

  /// `uses` lists a gradient once for each op of the run that will write or read it.
  void begin(uint64_t attempt, const std::vector<const at::Tensor*>& uses);
  /// Records that one of those ops has run. A bucket's all-reduce starts after its last op.
  void has_used(const at::Tensor* gradient);
  /// Starts the remaining buckets after the backward passes. If all are finished, returns a trace
  /// span for each. Otherwise another thread calls `wake` when it is worth asking again.
  std::optional<std::vector<pb::TraceEvent>> finish(std::function<void()> wake);
  /// Reduces the remaining buckets of a failed run with dummy data, even if the run never began on
  /// this rank. Waits until they are finished, or until `stop` is set.
  void abandon(uint64_t attempt, const std::atomic<bool>& stop);

 private:
  void serve();
  void reduce_next(std::unique_lock<std::mutex>& lock);
  void release_up_to(size_t end);
  bool is_finished() const { return failure_ || done_ == buckets_.size(); }

  std::unique_ptr<Communicator> group_;
  std::chrono::duration<double> grace_;
  pb::Failure fallback_failure_;

  // Only the compute thread uses these.
  uint64_t attempt_ = 0;
  BucketCountdown countdown_;

  // Only the reducer's thread uses this.
  at::Tensor staging_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Bucket> buckets_;
  size_t released_ = 0;
  size_t done_ = 0;
  bool is_abandoned_ = false;
  bool is_stopping_ = false;
  std::optional<pb::Failure> failure_;
  std::vector<pb::TraceEvent> spans_;
  std::function<void()> wake_;
  std::thread thread_;
};

}  // namespace tugline
