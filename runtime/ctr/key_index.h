#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/base/pages.h"
#include "runtime/sparse/rows.h"

namespace tugline {

/// A hash table of the keys of one pass. Most lookups miss the CPU's cache, and library maps do not
/// allow prefetching them.
class KeyIndex {
 public:
  struct Entry {
    uint64_t key;
    /// Its row in its owner's cache, from 1. The caller sets it for a new key, which has 0.
    uint32_t number;
    /// Its latest position among the rows that a batch requested.
    uint32_t position;
  };
  /// This covers the lowest load factor, and the old table during a rehash.
  static constexpr size_t kMaxBytesPerKey = 4 * sizeof(Entry);

  explicit KeyIndex(size_t expected_keys) { reserve(expected_keys); }

  /// Makes room for that many keys in total.
  void reserve(size_t keys) {
    size_t capacity = entries().size();
    while (4 * keys > 3 * capacity) capacity *= 2;
    if (capacity == entries().size()) return;
    Pages old(capacity * sizeof(Entry));
    pages_.swap(old);
    for (const Entry& entry : entries_of(old)) {
      if (entry.number != 0) find(entry.key) = entry;
    }
  }

  /// Returns the entry at which `find` will begin, for prefetching.
  const Entry* first_probe(uint64_t key) const { return &entries()[home_of(key)]; }

  Entry& find(uint64_t key) {
    const std::span<Entry> all = entries();
    size_t probe = home_of(key);
    while (all[probe].key != key && all[probe].number != 0) probe = (probe + 1) & (all.size() - 1);
    all[probe].key = key;
    return all[probe];
  }

 private:
  static std::span<Entry> entries_of(const Pages& pages) {
    return {reinterpret_cast<Entry*>(pages.data()), pages.size() / sizeof(Entry)};
  }
  std::span<Entry> entries() const { return entries_of(pages_); }
  size_t home_of(uint64_t key) const {
    return part_of_key(key, static_cast<uint32_t>(entries().size()));
  }

  /// Its size is a power of two.
  Pages pages_{size_t{1} << 16};
};

}  // namespace tugline
