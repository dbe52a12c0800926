#pragma once

#include "cuda/sparse/launch.h"

namespace tugline::gpu {

constexpr size_t kAlignment = 256;

template <class T>
constexpr size_t aligned_bytes(size_t count) {
  return (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
}

/// A queue's scratch memory, cut into arrays of `count` items. All calls use the same layout.
struct Scratch {
  static size_t bytes(size_t count) {
    return 2 * aligned_bytes<uint64_t>(count) + 3 * aligned_bytes<uint32_t>(count) +
           aligned_bytes<char>(workspace_bytes(narrow(count)));
  }

  Scratch(const Queue& queue, size_t count) {
    if (const size_t needed = bytes(count); queue.scratch_bytes < needed) {
      throw std::invalid_argument("a sparse kernel needs " + std::to_string(needed) +
                                  " bytes of scratch memory for " + std::to_string(count) +
                                  " items, and has " + std::to_string(queue.scratch_bytes));
    }
    if (reinterpret_cast<uintptr_t>(queue.scratch) % kAlignment != 0)
      throw std::invalid_argument("the sparse kernels' scratch memory is not aligned to 256 bytes");
    workspace = {queue.scratch, queue.scratch_bytes};
    keys = take<uint64_t>(count);
    sorted_keys = take<uint64_t>(count);
    sources = take<uint32_t>(count);
    sorted_sources = take<uint32_t>(count);
    sums = take<uint32_t>(count);
  }

  uint64_t* keys;
  uint64_t* sorted_keys;
  /// For each key, what it came from: a bag, a gradient or an example.
  uint32_t* sources;
  uint32_t* sorted_sources;
  uint32_t* sums;
  Workspace workspace;

 private:
  template <class T>
  T* take(size_t count) {
    void* const front = workspace.data;
    workspace.data = static_cast<char*>(front) + aligned_bytes<T>(count);
    workspace.bytes -= aligned_bytes<T>(count);
    return static_cast<T*>(front);
  }
};

}  // namespace tugline::gpu
