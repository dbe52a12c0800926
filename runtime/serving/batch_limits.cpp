#include "runtime/serving/batch_limits.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/kernels/kv_cache.h"

namespace tugline {

int64_t BatchLimits::blocks_for(int64_t tokens) const {
  return blocks_per_sequence + (cache_grows ? (tokens + kKvBlockSize - 1) / kKvBlockSize : 0);
}

int64_t BatchLimits::cache_tokens() const {
  return cache_grows ? (kv_blocks - blocks_per_sequence) * kKvBlockSize : 0;
}

void BatchLimits::size_cache(const pb::ServingEstimate& estimate, int64_t bytes) {
  const int64_t state_bytes = estimate.cache_bytes_per_sequence();
  cache_grows = estimate.cache_bytes_per_token() > 0;
  const int64_t block_bytes = cache_grows ? estimate.cache_bytes_per_token() * kKvBlockSize
                                          : std::max<int64_t>(state_bytes, 1);
  blocks_per_sequence = (state_bytes + block_bytes - 1) / block_bytes;
  kv_blocks = std::min<int64_t>(bytes / block_bytes, INT32_MAX);
  if (kv_blocks >= blocks_for(1)) return;
  throw Error(pb::Failure::CONFIG, "the KV cache has ", bytes,
              " bytes on a rank, and the shortest sequence needs ", blocks_for(1) * block_bytes,
              "; raise kv_cache_mb");
}

}  // namespace tugline
