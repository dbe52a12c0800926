#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tugline {

/// A lock-free single-producer, single-consumer queue of bytes. All its state is in memory that it
/// is given, which may be shared between processes. Zeroed memory is an empty queue.
class ShmQueue {
 public:
  static constexpr size_t kCacheLine = 64;

  static constexpr size_t bytes_for(size_t capacity) { return sizeof(Counts) + capacity; }

  /// `memory` begins at a cache line, and outlives the queue.
  explicit ShmQueue(std::span<std::byte> memory);

  /// These move as much as they can, and return how much that was.
  size_t write(std::span<const std::byte> bytes) const;
  size_t read(std::span<std::byte> space) const;

  /// The bytes that have been written and not read.
  size_t size() const;
  bool has_room() const { return size() < bytes_.size(); }
  bool has_bytes() const { return size() > 0; }

 private:
  struct Counts {
    alignas(kCacheLine) std::atomic<uint64_t> written;
    alignas(kCacheLine) std::atomic<uint64_t> read;
  };

  Counts* counts_;
  std::span<std::byte> bytes_;
};

}  // namespace tugline
