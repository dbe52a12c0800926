#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/base/pages.h"

namespace tugline {

/// The tokens in a block of the paged KV cache.
inline constexpr int64_t kKvBlockSize = 16;

/// One rank's paged KV cache: for each of its layers, the keys and values of its own heads. A layer
/// grows to the highest block in use, so unused blocks cost nothing. One thread uses it.
class KvCache {
 public:
  explicit KvCache(int64_t most_blocks) : most_blocks_(most_blocks) {}

  /// The layer's memory on the host, with room for `blocks` of that many floats.
  float* floats(int64_t layer, int64_t blocks, int64_t block_floats);
  /// The layer as [tokens, heads, width], with room for `blocks`.
  at::Tensor tensor(int64_t layer, int64_t blocks, int64_t heads, int64_t width,
                    const at::TensorOptions& options);

 private:
  int64_t capacity_for(int64_t blocks) const;

  int64_t most_blocks_;
  std::map<int64_t, Pages> pages_;
  std::map<int64_t, at::Tensor> tensors_;
};

/// Consecutive tokens of one sequence. `blocks` hold them, and the `past` before them.
struct PagedChunk {
  int64_t past;
  int64_t count;
  std::span<const int32_t> blocks;
};

/// While it lives, this thread's `paged_attention` ops take their tokens to be those chunks, one
/// after another. A chunk may attend to what an earlier chunk of the batch writes.
class PagedBatch {
 public:
  PagedBatch(KvCache& cache, std::vector<PagedChunk> chunks);
  PagedBatch(const PagedBatch&) = delete;
  PagedBatch& operator=(const PagedBatch&) = delete;
  ~PagedBatch();

  /// Throws if this thread has none.
  static PagedBatch& current();

  KvCache& cache;
  const std::vector<PagedChunk> chunks;
  int64_t tokens = 0;
  /// One more than the highest block.
  int64_t blocks = 0;
  /// The index tensors that all layers with one window share, on the device.
  std::map<int64_t, std::vector<at::Tensor>> indices_by_window;
};

}  // namespace tugline
