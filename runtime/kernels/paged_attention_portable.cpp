#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <limits>

#include "runtime/kernels/paged_attention.h"

namespace tugline {
namespace {

int64_t slot_of(const PagedChunk& chunk, int64_t position) {
  return chunk.blocks[position / kKvBlockSize] * kKvBlockSize + position % kKvBlockSize;
}

/// Returns the slots of the batch's tokens. Then, for each run of chunks of one size, it has the
/// slots of their keys as [chunks, keys], and which of those each token sees as [chunks, 1, tokens,
/// keys]. The decode steps are one such run.
std::vector<at::Tensor> indices_of(const PagedBatch& batch, const AttentionOptions& options,
                                   c10::Device device) {
  auto upload = [&](const std::vector<int64_t>& numbers) {
    return at::tensor(numbers, at::kLong).to(device);
  };
  std::vector<int64_t> written;
  for (const PagedChunk& chunk : batch.chunks) {
    for (int64_t i = 0; i < chunk.count; ++i) written.push_back(slot_of(chunk, chunk.past + i));
  }
  std::vector<at::Tensor> indices{upload(written)};
  for (auto begin = batch.chunks.begin(); begin != batch.chunks.end();) {
    const int64_t count = begin->count;
    const auto end = std::find_if(begin, batch.chunks.end(),
                                  [&](const PagedChunk& chunk) { return chunk.count != count; });
    int64_t keys = 0;
    for (const PagedChunk& chunk : std::span(begin, end))
      keys = std::max(keys, chunk.past + count - options.first_key(chunk.past));
    std::vector<int64_t> slots, key_positions, positions;
    for (const PagedChunk& chunk : std::span(begin, end)) {
      for (int64_t i = 0; i < keys; ++i) {
        key_positions.push_back(options.first_key(chunk.past) + i);
        // The padding repeats the last key, since a slot that was never written may hold a NaN.
        slots.push_back(slot_of(chunk, std::min(key_positions.back(), chunk.past + count - 1)));
      }
      for (int64_t i = 0; i < count; ++i) positions.push_back(chunk.past + i);
    }
    const at::Tensor distance =
        upload(positions).view({-1, 1, count, 1}).sub(upload(key_positions).view({-1, 1, 1, keys}));
    indices.push_back(upload(slots).view({-1, keys}));
    indices.push_back(options.window > 0 ? distance.ge(0).logical_and(distance.lt(options.window))
                                         : distance.ge(0));
    begin = end;
  }
  return indices;
}

/// The queries of a group of heads are rows of one head here: [chunks, heads, rows, width].
at::Tensor attend_gathered(const at::Tensor& queries, const at::Tensor& keys,
                           const at::Tensor& values, const at::Tensor& is_seen, int64_t group,
                           const AttentionOptions& options) {
  const at::Tensor mask = is_seen.repeat({1, 1, group, 1});
  if (options.softcap == 0 && !options.sinks)
    return at::scaled_dot_product_attention(queries, keys, values, mask, 0, false, options.scale);
  at::Tensor scores = queries.matmul(keys.transpose(2, 3)).to(at::kFloat).mul(options.scale);
  if (options.softcap > 0) scores = scores.div(options.softcap).tanh().mul(options.softcap);
  scores = scores.masked_fill(mask.logical_not(), -std::numeric_limits<float>::infinity());
  if (options.sinks) {
    const at::Tensor sinks = options.sinks->to(at::kFloat)
                                 .view({1, -1, group, 1})
                                 .expand({queries.size(0), -1, -1, is_seen.size(2)});
    scores = at::cat({scores, sinks.flatten(2).unsqueeze(3)}, 3);
  }
  return scores.softmax(3).narrow(3, 0, keys.size(2)).to(values.scalar_type()).matmul(values);
}

}  // namespace

at::Tensor portable_paged_attention(const at::Tensor& query, const at::Tensor& key,
                                    const at::Tensor& value, const AttentionOptions& options,
                                    PagedBatch& batch) {
  const int64_t heads = key.size(1), group = query.size(1) / heads, width = key.size(3);
  std::vector<at::Tensor>& indices = batch.indices_by_window[options.window];
  if (indices.empty()) indices = indices_of(batch, options, query.device());
  const at::Tensor cache =
      batch.cache.tensor(options.layer, batch.blocks, heads, width + value.size(3), key.options());
  cache.index_copy_(0, indices[0], at::cat({key[0], value[0]}, 2).transpose(0, 1));

  std::vector<at::Tensor> outputs;
  int64_t token = 0;
  for (size_t i = 1; i < indices.size(); i += 2) {
    const at::Tensor &slots = indices[i], &is_seen = indices[i + 1];
    const int64_t chunks = slots.size(0), count = is_seen.size(2);
    const at::Tensor gathered =
        cache.index_select(0, slots.flatten()).unflatten(0, slots.sizes()).transpose(1, 2);
    const at::Tensor queries = query[0]
                                   .narrow(1, token, chunks * count)
                                   .unflatten(1, {chunks, count})
                                   .transpose(0, 1)
                                   .reshape({chunks, heads, group * count, width});
    const at::Tensor attended = attend_gathered(queries, gathered.slice(3, 0, width),
                                                gathered.slice(3, width), is_seen, group, options);
    outputs.push_back(
        attended.reshape({chunks, heads * group, count, -1}).transpose(1, 2).flatten(0, 1));
    token += chunks * count;
  }
  return at::cat(outputs).contiguous().unsqueeze(0);
}

}  // namespace tugline
