#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/base/pages.h"
#include "runtime/sparse/rows.h"

namespace tugline {

/// Finds what a pass knows of a key. Most look-ups miss the cache, and no library's map lets them
/// be fetched ahead.
class KeyIndex {
 public:
  struct Entry {
    uint64_t key;
    /// Its row in its owner's cache, from 1. The caller sets it for a new key, which has 0.
    uint32_t number;
    /// Where it last stood among the rows that a batch wanted.
    uint32_t position;
  };
  /// At its emptiest, and while it grows.
  static constexpr size_t kMostBytesForAKey = 4 * sizeof(Entry);

  explicit KeyIndex(size_t expected_keys) { make_room(expected_keys); }

  /// For so many keys in all.
  void make_room(size_t keys) {
    size_t capacity = entries().size();
    while (4 * keys > 3 * capacity) capacity *= 2;
    if (capacity == entries().size()) return;
    Pages old(capacity * sizeof(Entry));
    pages_.swap(old);
    for (const Entry& entry : entries_of(old)) {
      if (entry.number != 0) find(entry.key) = entry;
    }
  }

  /// Where `find` will begin, for fetching ahead.
  const Entry* first_try(uint64_t key) const { return &entries()[home_of(key)]; }

  Entry& find(uint64_t key) {
    const std::span<Entry> all = entries();
    size_t place = home_of(key);
    while (all[place].key != key && all[place].number != 0) place = (place + 1) & (all.size() - 1);
    all[place].key = key;
    return all[place];
  }

 private:
  static std::span<Entry> entries_of(const Pages& pages) {
    return {reinterpret_cast<Entry*>(pages.data()), pages.size() / sizeof(Entry)};
  }
  std::span<Entry> entries() const { return entries_of(pages_); }
  size_t home_of(uint64_t key) const {
    return part_of_key(key, static_cast<uint32_t>(entries().size()));
  }

  /// A power of two.
  Pages pages_{size_t{1} << 16};
};

}  // namespace tugline
