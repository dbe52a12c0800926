#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>

#include "runtime/transport/shared_memory.h"

namespace tugline {

/// A futex that wakes one sleeping thread, from any thread of any process that has its file.
/// Ringing makes no system call while that thread is awake.
class Doorbell {
 public:
  Doorbell();
  explicit Doorbell(FileDescriptor file);

  const FileDescriptor& file() const { return file_; }

  /// Call it after publishing the work.
  void ring() const;

  /// Sleeps until a ring or the time limit, unless `has_work()`. It may also wake for no reason.
  template <class Predicate>
  void sleep_unless(const Predicate& has_work,
                    std::optional<std::chrono::microseconds> limit = std::nullopt) const {
    asleep().store(1, std::memory_order_relaxed);
    // Pairs with the fence in ring(): we see the work, or the ringer sees us asleep.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!has_work()) wait(limit);
    asleep().store(0, std::memory_order_relaxed);
  }

 private:
  std::atomic<uint32_t>& asleep() const { return mapping_.as<std::atomic<uint32_t>>(); }
  void wait(std::optional<std::chrono::microseconds> limit) const;

  FileDescriptor file_;
  Mapping mapping_;
};

}  // namespace tugline
