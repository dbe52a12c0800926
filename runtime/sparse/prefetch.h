#pragma once

#include <algorithm>
#include <cstddef>

namespace tugline {

/// Prefetches the first cache lines of a row. The hardware prefetcher follows a long one.
// GCC deletes calls of a function that only prefetches, unless it is inlined early.
[[gnu::always_inline]] inline void prefetch(const void* start, size_t bytes) {
  constexpr size_t kLineBytes = 64;
  const auto* first = static_cast<const char*>(start);
  bytes = std::min(bytes, 4 * kLineBytes);
  for (size_t offset = 0; offset < bytes; offset += kLineBytes) __builtin_prefetch(first + offset);
  __builtin_prefetch(first + bytes - 1);
}

}  // namespace tugline
