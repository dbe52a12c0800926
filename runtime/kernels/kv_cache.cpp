#include "runtime/kernels/kv_cache.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "runtime/base/error.h"

namespace tugline {
namespace {

thread_local PagedBatch* current_batch = nullptr;

}  // namespace

int64_t KvCache::capacity_for(int64_t blocks) const {
  TUGLINE_CHECK(blocks <= most_blocks_, "a block lies beyond the KV cache");
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(blocks))), most_blocks_);
}

float* KvCache::floats(int64_t layer, int64_t blocks, int64_t block_floats) {
  const size_t bytes = capacity_for(blocks) * block_floats * sizeof(float);
  Pages& pages = pages_.try_emplace(layer, bytes).first->second;
  if (pages.size() < bytes) pages.resize(bytes);
  return reinterpret_cast<float*>(pages.data());
}

at::Tensor KvCache::tensor(int64_t layer, int64_t blocks, int64_t heads, int64_t width,
                           const at::TensorOptions& options) {
  at::Tensor& held = tensors_[layer];
  if (held.defined() && held.size(0) >= blocks * kKvBlockSize) return held;
  const at::Tensor grown = at::empty({capacity_for(blocks) * kKvBlockSize, heads, width}, options);
  if (held.defined()) grown.narrow(0, 0, held.size(0)).copy_(held);
  return held = grown;
}

PagedBatch::PagedBatch(KvCache& cache, std::vector<PagedChunk> chunks)
    : cache(cache), chunks(std::move(chunks)) {
  for (const PagedChunk& chunk : this->chunks) {
    TUGLINE_CHECK(
        chunk.count > 0 && std::ssize(chunk.blocks) * kKvBlockSize >= chunk.past + chunk.count,
        "a chunk has too few blocks");
    tokens += chunk.count;
    blocks = std::max<int64_t>(blocks, std::ranges::max(chunk.blocks) + 1);
  }
  current_batch = this;
}

PagedBatch::~PagedBatch() { current_batch = nullptr; }

PagedBatch& PagedBatch::current() {
  TORCH_CHECK(current_batch != nullptr, "paged attention runs only in a paged decoder");
  return *current_batch;
}

}  // namespace tugline
