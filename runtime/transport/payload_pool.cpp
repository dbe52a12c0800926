#include "runtime/transport/payload_pool.h"

#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
// A huge page that is barely used then wastes little of the whole.
constexpr size_t kLargePayloadBytes = 4 * kHugePageBytes;

using PayloadBuffer = std::unique_ptr<std::byte, decltype(&std::free)>;

PayloadBuffer allocate_payload(size_t bytes) {
  void* memory = nullptr;
  const bool is_large = bytes >= kLargePayloadBytes;
  if (posix_memalign(&memory, is_large ? kHugePageBytes : kPayloadAlignment, bytes) != 0) {
    throw Error(pb::Failure::NODE, "tensors of ", bytes, " bytes, for which there is no memory");
  }
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), &std::free};
}

}  // namespace

struct PayloadPool::Idle {
  std::mutex mutex;
  /// Keyed by size, which is a power of two: the pages that a payload does not touch cost nothing.
  std::map<size_t, std::vector<PayloadBuffer>> buffers;
};

PayloadPool::PayloadPool() : idle_(std::make_shared<Idle>()) {}

std::shared_ptr<std::byte> PayloadPool::take(size_t bytes, bool one_off) {
  bytes = std::max(bytes, kPayloadAlignment);
  if (one_off) return allocate_payload(bytes);
  const size_t size = std::bit_ceil(bytes);
  std::unique_lock lock(idle_->mutex);
  std::vector<PayloadBuffer>& same_size = idle_->buffers[size];
  if (same_size.empty()) same_size.push_back(allocate_payload(size));
  PayloadBuffer buffer = std::move(same_size.back());
  same_size.pop_back();
  lock.unlock();
  return {buffer.release(), [idle = idle_, size](std::byte* memory) {
            const std::scoped_lock held(idle->mutex);
            idle->buffers[size].emplace_back(memory, &std::free);
          }};
}

}  // namespace tugline
