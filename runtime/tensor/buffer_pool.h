#pragma once

#include <array>
#include <cstddef>
#include <vector>

namespace tugline {

/// A caching allocator for one thread. While it exists, the buffers that the thread frees are
/// reused for its next tensors: malloc would return large ones to the system and fault them in
/// again for every micro-batch.
///
/// It hooks libtorch's CPU allocator, and leaves all other threads as they were. Its buffers are
/// ordinary malloc memory, so a tensor may outlive the pool or be freed by any thread.
class BufferPool {
 public:
  BufferPool();
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;
  ~BufferPool();

  void* take(size_t bytes);
  void give(void* buffer);

  /// Frees the buffers that have not been reused since the last call.
  void trim();

  size_t idle_bytes() const;

 private:
  struct SizeClass {
    /// The last is the most recently used, and the likeliest to be in a cache.
    std::vector<void*> idle;
    size_t untouched = 0;
  };
  static constexpr size_t kClasses = 512;

  std::array<SizeClass, kClasses> classes_;
};

}  // namespace tugline
