#pragma once

#include <cstddef>
#include <memory>

namespace tugline {

/// Caches buffers for received tensors, since page faults cost more than the receive. A buffer
/// returns when its last holder frees it, on any thread. The graph's credits bound the total.
class PayloadPool {
 public:
  PayloadPool();

  /// Returns a buffer aligned for a payload. A `one_off` buffer is not cached afterwards.
  std::shared_ptr<std::byte> take(size_t bytes, bool one_off);

 private:
  struct Idle;
  std::shared_ptr<Idle> idle_;
};

}  // namespace tugline
