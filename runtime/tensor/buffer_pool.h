#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "runtime/tensor/arena.h"

namespace tugline {

/// A caching allocator for one thread. While it exists, the buffers that the thread frees are
/// reused for its next tensors: malloc would return large ones to the system and fault them in
/// again for every micro-batch. Large buffers come from the process's `Arena`. Small ones are
/// malloc memory, kept by size class.
///
/// It hooks libtorch's CPU allocator, and leaves all other threads as they were. A tensor may
/// outlive the pool or be freed by any thread.
class BufferPool {
 public:
  static constexpr size_t kSmallestArenaBytes = size_t{32} << 10;

  /// Threads that compute side by side do without the arena, which would move memory between their
  /// caches.
  explicit BufferPool(bool uses_arena = true);
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  void* take(size_t bytes);
  void give(void* buffer);

  /// Frees the buffers that have not been reused since the last call.
  void trim();

  /// Counts only the size classes.
  size_t idle_bytes() const;

 private:
  struct SizeClass {
    /// The last is the most recently used, and the likeliest to be in a cache.
    std::vector<void*> idle;
    size_t untouched = 0;
  };
  static constexpr size_t kClasses = 512;

  std::array<SizeClass, kClasses> classes_;
  Arena& arena_ = Arena::shared();
  bool uses_arena_;
};

}  // namespace tugline
