#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "runtime/serving/call.h"
#include "runtime/serving/request_handle.h"

namespace tugline {

/// Where calls meet the standing graph, on rank 0. Each call in the queue or in flight has a scope.
/// Any thread may use it.
///
/// Where every rank has a caller, those usually make the same calls. A call that equals another
/// rank's with the same number shares its answer.
class Scheduler final : public RequestQueue {
 public:
  Scheduler(pb::ExportedModel model, int scopes, int callers);

  /// Calls wait until now. `knock` tells the graph's Source of a scope.
  void begin(std::function<void(int)> knock);
  std::unique_ptr<RequestHandle> open(const pb::ServingRequest& request, BundlePtr inputs) override;

  /// For the Cond. `back` is the iteration that the scope has just done, if any.
  std::optional<Iteration> next_iteration(int scope, std::optional<Iteration> back);
  void vacate(int scope);

  /// A caller of another rank will make no more calls.
  void note_departure();
  bool await_departures(std::chrono::milliseconds patience);

  /// Runs in flight go on. All other calls, and later ones, fail with `cause`.
  void close(const pb::Failure& cause);
  bool await_emptiness(std::chrono::milliseconds patience);
  /// The graph is gone, so all calls fail.
  void end(const pb::Failure& cause);
  bool has_ended() const;

 private:
  struct Entry;
  class LocalHandle;
  using EntryPtr = std::shared_ptr<Entry>;
  /// A call's number, and a digest of what it asks.
  using Key = std::pair<uint64_t, uint64_t>;

  EntryPtr share(const Key& key, EntryPtr entry);
  void seat_waiting();
  void fail_all(const pb::Failure& cause, bool spares_runs);

  const pb::ExportedModel model_;
  const int callers_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void(int)> knock_;
  std::vector<EntryPtr> by_scope_;
  std::vector<int> vacant_;
  /// Their callers wait for room in the queue.
  std::deque<EntryPtr> waiting_;
  std::map<Key, EntryPtr> recent_;
  int departures_ = 0;
  std::optional<pb::Failure> refusal_;
  bool has_ended_ = false;
};

}  // namespace tugline
