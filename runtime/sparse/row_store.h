#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "runtime/base/pages.h"
#include "runtime/sparse/prefetch.h"
#include "runtime/sparse/row_math.h"

namespace tugline {

/// A hash table from 64-bit keys to rows of floats, for one thread.
///
/// Records (key, unseen days, row) are contiguous, and numbered in their order of arrival. The
/// index has four bytes a slot, and is rebuilt from the records, so growing never holds two copies
/// of anything. A general hash map would leave room for whole rows in its empty slots.
class RowStore {
 public:
  using Number = uint32_t;
  static constexpr Number kAbsent = UINT32_MAX;

  explicit RowStore(int width);

  size_t size() const { return size_; }
  size_t bytes() const { return size_ * record_bytes_ + index_.size(); }

  uint64_t key(size_t number) const {
    uint64_t key = 0;
    std::memcpy(&key, record(number), sizeof(key));
    return key;
  }
  // Adding a row may move the others.
  uint32_t& unseen_days(size_t number) {
    return *reinterpret_cast<uint32_t*>(record(number) + sizeof(uint64_t));
  }
  float* row(size_t number) { return reinterpret_cast<float*>(record(number) + kHeaderBytes); }

  /// Calls `visit(i, number, is_new)` for each key in turn, with its row prefetched. An unknown
  /// key is `kAbsent`, or with `create` gets a row that `visit` must fill.
  template <class Visit>
  void find_each(std::span<const uint64_t> keys, bool create, const Visit& visit) {
    // A key costs two cache misses, for its slot and its record. With a loop for each, the
    // misses of a whole block overlap.
    constexpr size_t kBlockKeys = 128;
    std::array<uint64_t, kBlockKeys> hashes{};
    std::array<Number, kBlockKeys> likely{};
    for (size_t first = 0; first < keys.size(); first += kBlockKeys) {
      const size_t count = std::min(kBlockKeys, keys.size() - first);
      for (size_t i = 0; i < count; ++i) {
        hashes[i] = scramble(keys[first + i]);
        __builtin_prefetch(slots() + home(hashes[i]));
      }
      for (size_t i = 0; i < count; ++i) {
        likely[i] = number_in(slots()[next_candidate(hashes[i], home(hashes[i]))]);
        if (likely[i] != kAbsent) prefetch(record(likely[i]), record_bytes_);
      }
      for (size_t i = 0; i < count; ++i) {
        const uint64_t wanted = keys[first + i];
        if (likely[i] != kAbsent && key(likely[i]) == wanted) {
          visit(first + i, likely[i], false);
          continue;
        }
        const size_t probe = probe_for(wanted);
        const bool is_new = create && slots()[probe] == 0;
        visit(first + i, is_new ? add(wanted, probe) : number_in(slots()[probe]), is_new);
      }
    }
  }

  /// Drops the rows for which `keeps(number)` is false, and gives their memory back.
  template <class Keeps>
  void retain(const Keeps& keeps) {
    size_t kept = 0;
    for (size_t number = 0; number < size_; ++number) {
      if (!keeps(number)) continue;
      if (kept != number) std::memcpy(record(kept), record(number), record_bytes_);
      ++kept;
    }
    if (kept != size_) truncate(kept);
  }

 private:
  static constexpr size_t kHeaderBytes = sizeof(uint64_t) + sizeof(uint32_t);

  std::byte* record(size_t number) const { return records_.data() + number * record_bytes_; }

  // A slot is 0, or a record's number plus 1 under `mask_` and bits of its hash above.
  uint32_t* slots() const { return reinterpret_cast<uint32_t*>(index_.data()); }
  /// `kAbsent` for an empty slot.
  Number number_in(uint32_t slot) const { return (slot & mask_) - 1; }
  uint32_t tag(uint64_t hash) const { return static_cast<uint32_t>(hash) & ~mask_; }
  size_t home(uint64_t hash) const { return (hash >> 32) & mask_; }

  /// The first slot from `probe` on that is empty or has the hash's tag.
  size_t next_candidate(uint64_t hash, size_t probe) const {
    while (slots()[probe] != 0 && (slots()[probe] & ~mask_) != tag(hash)) {
      probe = (probe + 1) & mask_;
    }
    return probe;
  }

  /// The key's slot, or the empty one that it would get.
  size_t probe_for(uint64_t wanted) const {
    const uint64_t hash = scramble(wanted);
    size_t probe = next_candidate(hash, home(hash));
    while (slots()[probe] != 0 && key(number_in(slots()[probe])) != wanted) {
      probe = next_candidate(hash, (probe + 1) & mask_);
    }
    return probe;
  }

  Number add(uint64_t key, size_t probe);
  void truncate(size_t size);
  /// Rebuilds the index with enough slots for `rows`. They must be zeroed.
  void fill_index(size_t rows);

  size_t record_bytes_;
  size_t size_ = 0;
  uint32_t mask_ = 0;
  Pages records_;
  Pages index_;
};

}  // namespace tugline
