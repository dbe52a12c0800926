#include "runtime/sparse/row_store.h"

#include "runtime/base/error.h"

namespace tugline {
namespace {

constexpr size_t kMinSlots = 1024;
constexpr size_t kMaxSlots = size_t{1} << 32;

/// Linear probing slows down quickly above this load.
constexpr size_t rows_that_fit(size_t slots) { return slots / 4 * 3; }

size_t slots_for(size_t rows) {
  size_t slots = kMinSlots;
  while (rows_that_fit(slots) < rows) slots *= 2;
  return slots;
}

}  // namespace

RowStore::RowStore(int width)
    : record_bytes_(kHeaderBytes + width * sizeof(float)),
      records_(record_bytes_),
      index_(kMinSlots * sizeof(uint32_t)) {
  fill_index(0);
}

RowStore::Number RowStore::add(uint64_t key, size_t probe) {
  const size_t needed_bytes = (size_ + 1) * record_bytes_;
  if (needed_bytes > records_.size()) records_.resize(2 * needed_bytes);
  if (size_ == rows_that_fit(size_t{mask_} + 1)) {
    if (size_ == rows_that_fit(kMaxSlots)) {
      throw Error(pb::Failure::CONFIG, "a shard of a sparse table holds at most ", size_,
                  " rows; give the table more shards");
    }
    // The old index is freed before the new one's pages are touched.
    Pages(slots_for(size_ + 1) * sizeof(uint32_t)).swap(index_);
    fill_index(size_ + 1);
    probe = probe_for(key);
  }
  const auto number = static_cast<Number>(size_++);
  std::memcpy(record(number), &key, sizeof(key));
  unseen_days(number) = 0;
  slots()[probe] = tag(scramble(key)) | (number + 1);
  return number;
}

void RowStore::truncate(size_t size) {
  // Nothing here allocates, because a shrink may be the answer to low memory.
  size_ = size;
  records_.resize(size_ * record_bytes_);
  index_.resize(slots_for(size_) * sizeof(uint32_t));
  std::memset(index_.data(), 0, index_.size());
  fill_index(size_);
}

void RowStore::fill_index(size_t rows) {
  constexpr size_t kAhead = 32;
  mask_ = static_cast<uint32_t>(slots_for(rows) - 1);
  for (size_t number = 0; number < size_; ++number) {
    if (number + kAhead < size_) __builtin_prefetch(slots() + home(scramble(key(number + kAhead))));
    const uint64_t hash = scramble(key(number));
    size_t probe = home(hash);
    while (slots()[probe] != 0) probe = (probe + 1) & mask_;
    slots()[probe] = tag(hash) | static_cast<uint32_t>(number + 1);
  }
}

}  // namespace tugline
