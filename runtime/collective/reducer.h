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

/// Reduces a rank's buckets with its replicas, on a thread of its own. The compute thread calls it.
///
/// Every run takes every rank through all buckets in their order, even a run that fails. That is
/// what keeps the replicas in step.
class Reducer {
 public:
  /// When the group fails, a node has mostly died, and the coordinator will name it. Only if it has
  /// not within `grace` is `breakdown` thrown, with the group's message appended.
  Reducer(std::unique_ptr<Communicator> group, std::chrono::duration<double> grace,
          pb::Failure breakdown);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  /// Does not wait for the replicas.
  ~Reducer();

  /// Between runs.
  void plan(const pb::RankProgram& program, State& state);

  /// `uses` has a gradient once for each op of the run that will write or read it.
  void begin(uint64_t attempt, const std::vector<const at::Tensor*>& uses);
  /// One of those ops has run. After its last, a bucket sets out.
  void has_used(const at::Tensor* gradient);
  /// The passes are over, so the other buckets set out too. If all are back, returns a span for
  /// each. If not, `wake` is called on another thread when it is worth asking again.
  std::optional<std::vector<pb::TraceEvent>> finish(std::function<void()> wake);
  /// Waits until what is left of a failed run, begun here or not, is through, or `stop` is set.
  void abandon(uint64_t attempt, const std::atomic<bool>& stop);

 private:
  void serve();
  void reduce_next(std::unique_lock<std::mutex>& lock);
  void release_up_to(size_t end);
  bool is_through() const { return failure_ || done_ == buckets_.size(); }

  std::unique_ptr<Communicator> group_;
  std::chrono::duration<double> grace_;
  pb::Failure breakdown_;

  // The compute thread's.
  uint64_t attempt_ = 0;
  BucketCountdown countdown_;

  // The reducing thread's.
  at::Tensor staging_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Bucket> buckets_;
  size_t released_ = 0;
  size_t done_ = 0;
  bool is_abandoned_ = false;
  bool is_ending_ = false;
  std::optional<pb::Failure> failure_;
  std::vector<pb::TraceEvent> spans_;
  std::function<void()> wake_;
  std::thread thread_;
};

}  // namespace tugline
