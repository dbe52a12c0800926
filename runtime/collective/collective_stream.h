#pragma once

#include <cstddef>
#include <functional>

namespace tugline {

/// Runs collectives in order, beside the kernels of the compute thread, which alone calls it.
class CollectiveStream {
 public:
  CollectiveStream() = default;
  CollectiveStream(const CollectiveStream&) = delete;
  CollectiveStream& operator=(const CollectiveStream&) = delete;
  virtual ~CollectiveStream() = default;

  /// `work` follows all kernels so far. What it uses must stay valid while it is pending.
  virtual void enqueue(std::function<void()> work) = 0;
  /// Returns how many of the latest calls later kernels cannot rely on yet.
  virtual size_t pending() const = 0;
  /// Makes that at most `count`. Throws if a collective has failed, or the job is ending.
  virtual void wait(size_t count) = 0;
};

}  // namespace tugline
