#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>

#include "runtime/serving/batch_scheduler.h"
#include "runtime/serving/request_handle.h"

namespace tugline {

/// Joins a `BatchScheduler` to its callers and to the serving graph, on rank 0. Callers' threads,
/// the compute thread and the scheduler actor all use it.
///
/// Where every rank has a caller, those usually make the same calls. A request that equals another
/// rank's with the same number is computed once.
class Scheduler final : public RequestQueue {
 public:
  /// `admit` tells the graph's Source that there is a batch for a free scope.
  Scheduler(pb::ExportedModel model, const BatchLimits& limits, int callers,
            std::function<void(int)> admit);

  /// The graph has begun to run. Requests wait until then.
  void start();
  /// Returns once the graph has begun to run, or has ended.
  void await_start();

  std::unique_ptr<RequestHandle> submit(const pb::ServingRequest& request,
                                        BundlePtr inputs) override {
    return submit(request, inputs, nullptr);
  }
  /// Any thread calls `on_progress`, under the scheduler's lock, while the handle lives.
  std::unique_ptr<RequestHandle> submit(const pb::ServingRequest& request, const BundlePtr& inputs,
                                        std::function<void()> on_progress);

  /// The graph's Cond calls these two. `finished` is the scope's last batch, if it has had one.
  std::optional<Batch> next_batch(int scope, std::optional<Batch> finished);
  void release_scope(int scope);

  pb::ServingStats stats() override;
  std::vector<int64_t> end_tokens() override {
    return {model_.end_tokens().begin(), model_.end_tokens().end()};
  }

  /// The caller of another rank will submit no more requests.
  void remove_caller();
  /// Returns whether all other ranks' callers have left within the timeout.
  bool await_other_callers(std::chrono::milliseconds timeout);

  /// Forward passes in flight go on. All other requests, and later ones, fail with `cause`.
  void close(const pb::Failure& cause);
  /// Returns whether all scopes have become free within the timeout.
  bool await_idle(std::chrono::milliseconds timeout);
  /// The graph has ended, so all requests fail.
  void end(const pb::Failure& cause);

 private:
  struct Entry;
  class LocalHandle;
  using EntryPtr = std::shared_ptr<Entry>;
  /// A request's number, and a digest of its contents.
  using Key = std::pair<uint64_t, uint64_t>;

  EntryPtr deduplicate(const Key& key, EntryPtr entry);
  void admit_waiting();
  void fail_all(const pb::Failure& cause, bool spares_runs);

  const pb::ExportedModel model_;
  const BatchLimits limits_;
  const int callers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void(int)> admit_;
  BatchScheduler batches_;
  /// The accepted requests that are not done.
  std::map<const Call*, EntryPtr> open_;
  std::vector<int> free_scopes_;
  /// A scope that has been admitted, and has yet to ask for its first batch.
  std::optional<int> starting_scope_;
  /// Something has changed since a scope last found no batch.
  bool has_news_ = false;
  /// These requests wait for a place in the queue.
  std::deque<EntryPtr> waiting_;
  std::map<Key, EntryPtr> recent_;
  int callers_left_ = 0;
  std::optional<pb::Failure> refusal_;
  bool has_started_ = false;
  bool has_ended_ = false;
};

}  // namespace tugline
