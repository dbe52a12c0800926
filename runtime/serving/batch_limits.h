#pragma once

#include <cstdint>

#include "messages/serving.pb.h"

namespace tugline {

struct BatchLimits {
  /// The most calls that share the batches, and how many more may wait.
  int max_running = 1;
  int max_waiting = 0;
  /// So many batches are in the pipeline at once.
  int stages = 1;
  int64_t max_batch_tokens = 1;

  int64_t kv_blocks = 0;
  /// A sequence takes so many blocks for its recurrent state, and more for its tokens if it grows.
  int64_t blocks_per_sequence = 0;
  bool cache_grows = true;
  /// Cached prefixes may take all blocks that nothing else needs.
  bool fills_cache = false;

  int64_t blocks_for(int64_t tokens) const;
  /// The longest sequence that the cache holds, or 0 if its length does not matter.
  int64_t cache_tokens() const;

  /// Divides a rank's bytes into blocks. Throws a CONFIG error if they hold no sequence.
  void size_cache(const pb::ServingEstimate& estimate, int64_t bytes);
};

}  // namespace tugline
