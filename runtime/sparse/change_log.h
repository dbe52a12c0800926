#pragma once

#include <cstdint>
#include <vector>

#include "runtime/sparse/row_store.h"

namespace tugline {

/// Tracks the changes to a store since its last save, for delta checkpoints.
///
/// The store keeps its rows in their order of arrival, so the saved ones are at the front. One bit
/// beside the unseen days of such a row tells whether it has been rewritten. A shrink is only
/// counted, because repeating it on the saved rows does the same to all that were not rewritten.
class ChangeLog {
 public:
  explicit ChangeLog(RowStore& store) : store_(store) {}

  uint32_t unseen_days(size_t number) const { return store_.unseen_days(number) & ~kRewritten; }
  bool has_changed(size_t number) const { return number >= saved_ || is_rewritten(number); }
  size_t changed_rows() const { return rewritten_ + store_.size() - saved_; }
  size_t shrinks() const { return shrinks_; }
  /// The keys of saved rows that were rewritten and evicted. A replayed shrink might keep them.
  const std::vector<uint64_t>& evicted() const { return evicted_; }

  void record_write(size_t number, uint32_t unseen_days) {
    const bool is_saved = number < saved_;
    if (is_saved && !is_rewritten(number)) ++rewritten_;
    store_.unseen_days(number) = (unseen_days & ~kRewritten) | (is_saved ? kRewritten : 0);
  }

  /// Keeps the rows for which `keeps(number)` is true, and makes them a day older.
  template <class Keeps>
  void shrink(const Keeps& keeps) {
    // Nothing may fail while the rows move.
    evicted_.reserve(evicted_.size() + rewritten_);
    const size_t saved_before = saved_;
    store_.retain([&](size_t number) {
      if (keeps(number)) {
        ++store_.unseen_days(number);
        return true;
      }
      if (number < saved_before) --saved_;
      if (is_rewritten(number)) {
        --rewritten_;
        evicted_.push_back(store_.key(number));
      }
      return false;
    });
    ++shrinks_;
    evicted_.shrink_to_fit();
  }

  void mark_saved() {
    for (size_t number = 0; rewritten_ > 0; ++number) {
      if (!is_rewritten(number)) continue;
      store_.unseen_days(number) &= ~kRewritten;
      --rewritten_;
    }
    saved_ = store_.size();
    shrinks_ = 0;
    evicted_ = std::vector<uint64_t>();
  }

 private:
  // No row outlasts 2^31 - 1 days.
  static constexpr uint32_t kRewritten = uint32_t{1} << 31;

  bool is_rewritten(size_t number) const { return (store_.unseen_days(number) & kRewritten) != 0; }

  RowStore& store_;
  size_t saved_ = 0;
  size_t rewritten_ = 0;
  size_t shrinks_ = 0;
  std::vector<uint64_t> evicted_;
};

}  // namespace tugline
