#include "runtime/kernels/paged_attention.h"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

static_assert(kKvBlockSize == cpu::kKvBlockTokens);

/// A tensor of [1, heads, tokens, width] with contiguous rows.
class HeadRows {
 public:
  explicit HeadRows(const at::Tensor& tensor)
      : tensor_(tensor.stride(3) == 1 ? tensor : tensor.contiguous()),
        data_(floats_of(tensor_)),
        head_stride_(tensor_.stride(1)),
        token_stride_(tensor_.stride(2)) {}

  const float* row(int64_t head, int64_t token) const {
    return data_ + head * head_stride_ + token * token_stride_;
  }

 private:
  at::Tensor tensor_;
  const float* data_;
  int64_t head_stride_;
  int64_t token_stride_;
};

/// Some tokens of a chunk, whose first has the index `token` in the batch.
struct TokenSpan {
  const PagedChunk* chunk;
  int64_t position;
  int64_t token;
  int64_t count;
};

/// One layer's attention on the host. `cpu::PagedTile` has the layout of a block.
class HostAttention {
 public:
  HostAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                const AttentionOptions& options, PagedBatch& batch)
      : queries_(query),
        keys_(key),
        values_(value),
        options_(options),
        sinks_(options.sinks ? options.sinks->to(at::kFloat).contiguous() : at::Tensor()),
        kv_heads_(key.size(1)),
        group_(query.size(1) / kv_heads_),
        width_(key.size(3)),
        value_width_(value.size(3)),
        head_floats_((width_ + cpu::ceil_div(value_width_, kKvBlockSize) * kKvBlockSize) *
                     kKvBlockSize),
        cache_(batch.cache.floats(options.layer, batch.blocks, kv_heads_ * head_floats_)),
        result_(new_floats({1, batch.tokens, query.size(1), value_width_})),
        output_(result_.mutable_data_ptr<float>()) {
    int64_t token = 0;
    for (const PagedChunk& chunk : batch.chunks) {
      for (int64_t done = 0; done < chunk.count; done += kKvBlockSize) {
        const int64_t position = chunk.past + done;
        const int64_t count = std::min(kKvBlockSize, chunk.count - done);
        spans_.push_back({&chunk, position, token + done, count});
        keys_read_ += count * (position + count - options.first_key(position));
      }
      token += chunk.count;
    }
  }

  at::Tensor run() const {
    for_each_head(result_.numel() / group_, &HostAttention::write);
    for_each_head(keys_read_ * kv_heads_ * group_ * width_, &HostAttention::attend);
    return result_;
  }

 private:
  void for_each_head(int64_t cost,
                     void (HostAttention::*work)(const TokenSpan&, int64_t) const) const {
    const int64_t items = std::ssize(spans_) * kv_heads_;
    // A chunk's last tokens have the most keys, and so go first.
    auto item = [&](int64_t index) {
      (this->*work)(spans_.rbegin()[index / kv_heads_], index % kv_heads_);
    };
    if (useful_threads(items, cost / items) > 1) return parallel_for(items, item);
    for (int64_t index = 0; index < items; ++index) item(index);
  }

  void write(const TokenSpan& span, int64_t head) const {
    for (int64_t i = 0; i < span.count; ++i) {
      const int64_t position = span.position + i;
      const int64_t block = span.chunk->blocks[position / kKvBlockSize];
      const int64_t slot = position % kKvBlockSize;
      float* keys = cache_ + (block * kv_heads_ + head) * head_floats_;
      const float* key = keys_.row(head, span.token + i);
      for (int64_t d = 0; d < width_; ++d) keys[d * kKvBlockSize + slot] = key[d];
      const float* value = values_.row(head, span.token + i);
      for (int64_t column = 0; column < value_width_; column += kKvBlockSize) {
        std::copy_n(value + column, std::min(kKvBlockSize, value_width_ - column),
                    keys + (width_ + column + slot) * kKvBlockSize);
      }
    }
  }

  void attend(const TokenSpan& span, int64_t kv_head) const {
    thread_local std::vector<float> scratch;
    // A row begins at a block's start, and the kernel reads and writes whole vectors past its end.
    const int64_t keys = span.position + span.count - options_.first_key(span.position);
    const int64_t stride = (keys / kKvBlockSize + 3) * kKvBlockSize;
    scratch.resize(std::max<size_t>(scratch.size(), cpu::kPagedTileRows * (width_ + stride)));
    std::array<cpu::PagedQuery, cpu::kPagedTileRows> rows{};
    const int64_t total = span.count * group_;
    const int64_t height = cpu::even_part(total, cpu::kPagedTileRows, 1);
    for (int64_t first = 0; first < total; first += height) {
      const int64_t count = std::min(height, total - first);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t offset = (first + i) / group_;
        const int64_t head = kv_head * group_ + (first + i) % group_;
        const int64_t token = span.token + offset;
        std::copy_n(queries_.row(head, token), width_, &scratch[i * width_]);
        rows.at(i) = {
            options_.first_key(span.position + offset), span.position + offset,
            sinks_.defined() ? floats_of(sinks_)[head] : -std::numeric_limits<float>::infinity(),
            output_ + (token * kv_heads_ * group_ + head) * value_width_};
      }
      cpu::kernels().attend_paged({std::span(rows).first(count),
                                   {scratch.data(), width_, 1},
                                   cache_ + kv_head * head_floats_,
                                   kv_heads_ * head_floats_,
                                   span.chunk->blocks.data(),
                                   value_width_,
                                   static_cast<float>(options_.scale),
                                   static_cast<float>(options_.softcap),
                                   {&scratch[cpu::kPagedTileRows * width_], stride, 1}});
    }
  }

  HeadRows queries_, keys_, values_;
  const AttentionOptions& options_;
  at::Tensor sinks_;
  int64_t kv_heads_, group_, width_, value_width_, head_floats_;
  float* cache_;
  at::Tensor result_;
  float* output_;
  std::vector<TokenSpan> spans_;
  int64_t keys_read_ = 0;
};

}  // namespace

at::Tensor paged_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           int64_t layer, double scale, int64_t window, double softcap,
                           const std::optional<at::Tensor>& sinks) {
  PagedBatch& batch = PagedBatch::current();
  for (const at::Tensor* each : {&query, &key, &value}) {
    TORCH_CHECK(each->dim() == 4 && each->size(0) == 1 && each->size(2) == batch.tokens &&
                    each->numel() > 0 && each->dtype() == query.dtype(),
                "sizes ", each->sizes(), " do not fit a batch of ", batch.tokens, " tokens");
  }
  TORCH_CHECK(key.size(1) == value.size(1) && query.size(1) % key.size(1) == 0 &&
                  query.size(3) == key.size(3) && (!sinks || sinks->numel() == query.size(1)),
              "queries of ", query.sizes(), " do not fit keys of ", key.sizes());
  const AttentionOptions options{layer, scale, window, softcap, sinks};
  if (query.is_cpu() && query.scalar_type() == at::kFloat)
    return HostAttention(query, key, value, options, batch).run();
  return portable_paged_attention(query, key, value, options, batch);
}

}  // namespace tugline
