#pragma once

#include <deque>
#include <list>
#include <map>

#include "runtime/serving/batch.h"
#include "runtime/serving/batch_limits.h"
#include "runtime/serving/block_manager.h"
#include "runtime/serving/call.h"

namespace tugline {

/// Continuous batching, as a state machine with no thread, lock or clock. It forms each batch from
/// all running calls of one program, within a budget of tokens: first the decode steps, and then
/// chunks of prompts, oldest first. If the KV cache is full, a new sequence waits, and an old one
/// takes the blocks of the youngest, which is computed again later.
///
/// Every stage must run the batches in the order in which they were formed. A block can then be
/// shared or reused as soon as its last writer or reader is in a batch.
class BatchScheduler {
 public:
  using CallPtr = std::shared_ptr<Call>;

  explicit BatchScheduler(const BatchLimits& limits)
      : limits_(limits), blocks_(limits.kv_blocks, limits.fills_cache) {}

  /// How many calls it holds. One that is done is held until its batches are back.
  int64_t size() const { return std::ssize(running_) + std::ssize(waiting_); }
  void add(CallPtr call);
  /// Drops the calls whose answers are done. Call it after failing one.
  void sweep();
  bool is_in_a_batch(const Call& call) const;

  /// If it is false, `next_batch` would return none.
  bool may_have_batch() const;
  std::optional<Batch> next_batch();
  /// Returns the calls whose answers have changed.
  std::vector<CallPtr> finish(Batch batch);

  pb::ServingStats stats() const;

 private:
  struct Running {
    CallPtr call;
    /// It changes when the cache is dropped, so that batches in flight no longer count.
    uint64_t id = 0;
    int batches_in_flight = 0;
    uint64_t last_batch = 0;
    /// The program whose cache it has, and how many tokens that covers once its batches are back.
    std::optional<int> cached_part = {};
    int64_t scheduled = 0;
    BlockTable table = {};
    bool is_paged = false;
    bool has_begun = false;
  };
  /// A call's share of the batch that is being formed.
  struct Pick {
    Running* running;
    int64_t count;
  };
  struct InFlight {
    bool is_paged = false;
    std::vector<Running*> members;
  };

  static bool is_ready(const Running& running);
  std::vector<Pick> pick_with(Running& first);
  static int64_t tokens_to_take(const Running& running, const NextStep& step, int64_t budget);
  bool open_cache(Running& running, const NextStep& step);
  bool grow_cache(Running& running, const NextStep& step);
  void drop_cache(Running& running);
  void describe(std::span<const Pick> picks, Batch& batch);
  void recover(const InFlight& failed, const pb::BatchHeader& header);

  BatchLimits limits_;
  BlockManager blocks_;
  /// Both are in order of arrival.
  std::list<Running> running_;
  std::deque<CallPtr> waiting_;
  std::map<uint64_t, InFlight> in_flight_;
  std::map<int, uint64_t> last_batch_by_part_;
  /// The ids whose caches the stages have yet to free.
  std::vector<uint64_t> ended_;
  uint64_t last_id_ = 0;
  pb::ServingStats counts_;
};

}  // namespace tugline
