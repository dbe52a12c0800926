#pragma once

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/collective/bucket.h"
#include "runtime/collective/collective_stream.h"

namespace tugline {

/// The compute thread waits while older gradients than the latest bucket's hold more than this.
inline constexpr int64_t kMostGradientBytesInFlight = 4 * kBucketBytes;

/// Makes a rank's collectives with its replicas, beside its kernels. The compute thread calls it.
///
/// All replicas fire their tasks in one order, and each firing has its task's buckets, whichever
/// program it runs. Ops only say when a bucket may start. Every rank goes through all buckets up to
/// the commit, even in a run that fails. That keeps the replicas' collectives matched.
class BucketQueue {
 public:
  struct Firing {
    int64_t task;
    bool runs_ops;
    /// See `pb::Task::reduces`.
    bool reduces;
  };

  /// `group` must outlive the queue.
  BucketQueue(Communicator& group, std::unique_ptr<CollectiveStream> stream, c10::Device device);

  /// Call these two only between runs.
  void plan(const pb::RankProgram& program, State& state);
  void set_order(std::vector<Firing> firings) { firings_ = std::move(firings); }

  bool has_buckets(int64_t task) const { return buckets_.contains(task); }

  void begin(uint64_t attempt);
  /// These go around each firing of the order. The second returns the collectives that have ended.
  void begin_firing();
  std::vector<pb::TraceEvent> end_firing();

  /// Hands over a micro-batch's gradient for the sum of that name. It must not change any more.
  void reduce_scatter(std::string_view name, const at::Tensor& gradient);
  /// Returns all rows of the weight of that name, and starts to gather the next bucket.
  at::Tensor gather(std::string_view name);
  /// Sums in place, after all buckets so far.
  void all_reduce(const at::Tensor& tensor);

  /// That run has failed, whether or not it has begun here. It changes no buffer from now on.
  void abandon(uint64_t attempt);
  /// Starts, on dummy data, what is left of the first so many firings that precede the commit.
  void skip_firings(size_t count);
  /// Skips all of them, and waits.
  void skip_all();

 private:
  struct Call {
    const Bucket* bucket;
    Bucket::Values values;
    pb::TraceEvent span = {};
  };

  /// Returns the call and the member of that name that a gradient, or else a gather, is next for.
  std::pair<size_t, size_t> find(std::string_view name, bool is_gather) const;
  void start_up_to(size_t end, bool is_dummy = false);
  void wait_up_to(size_t end);
  /// Starts calls one by one, so that their memory is never all held at once.
  void drain_up_to(size_t end, bool is_dummy);
  size_t first_of_firing() const { return firing_ == 0 ? 0 : ends_[firing_ - 1]; }

  Communicator& group_;
  c10::Device device_;
  std::map<int64_t, std::vector<Bucket>> buckets_;
  std::vector<Firing> firings_;

  uint64_t attempt_ = 0;
  bool is_abandoned_ = false;
  /// The run's calls, and for each firing the end of its own.
  std::vector<Call> calls_;
  std::vector<size_t> ends_;
  size_t firing_ = 0;
  size_t started_ = 0;
  size_t ended_ = 0;
  /// The first call of this firing whose gathered weights no op has asked for.
  size_t unasked_ = 0;
  std::vector<pb::TraceEvent> spans_;
  // Declared last so that it dies first, since it may be at work on the calls.
  std::unique_ptr<CollectiveStream> stream_;
};

}  // namespace tugline
