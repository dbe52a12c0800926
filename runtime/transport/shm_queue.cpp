#include "runtime/transport/shm_queue.h"

#include <algorithm>

#include "runtime/base/error.h"

namespace tugline {

ShmQueue::ShmQueue(std::span<std::byte> memory)
    : counts_(reinterpret_cast<Counts*>(memory.data())) {
  TUGLINE_CHECK(memory.size() > sizeof(Counts), "a queue in ", memory.size(), " bytes");
  bytes_ = memory.subspan(sizeof(Counts));
}

size_t ShmQueue::size() const {
  const uint64_t count = counts_->written.load(std::memory_order_acquire) -
                         counts_->read.load(std::memory_order_acquire);
  TUGLINE_CHECK(count <= bytes_.size(), "a queue claims to hold ", count, " bytes");
  return count;
}

size_t ShmQueue::write(std::span<const std::byte> bytes) const {
  const size_t count = std::min(bytes.size(), bytes_.size() - size());
  if (count == 0) return 0;
  const uint64_t written = counts_->written.load(std::memory_order_relaxed);
  const size_t start = written % bytes_.size();
  const size_t before_wrap = std::min(count, bytes_.size() - start);
  std::copy_n(bytes.data(), before_wrap, &bytes_[start]);
  std::copy_n(bytes.data() + before_wrap, count - before_wrap, bytes_.data());
  counts_->written.store(written + count, std::memory_order_release);
  return count;
}

size_t ShmQueue::read(std::span<std::byte> space) const {
  const size_t count = std::min(space.size(), size());
  if (count == 0) return 0;
  const uint64_t read = counts_->read.load(std::memory_order_relaxed);
  const size_t start = read % bytes_.size();
  const size_t before_wrap = std::min(count, bytes_.size() - start);
  std::copy_n(&bytes_[start], before_wrap, space.data());
  std::copy_n(bytes_.data(), count - before_wrap, space.data() + before_wrap);
  counts_->read.store(read + count, std::memory_order_release);
  return count;
}

}  // namespace tugline
