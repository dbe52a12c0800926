#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/kernels/kv_cache.h"

namespace tugline {

struct AttentionOptions {
  int64_t layer;
  double scale;
  /// A token attends to so many, itself included. 0 is all before it.
  int64_t window;
  /// Scores become `softcap * tanh(score / softcap)`. 0 is none.
  double softcap;
  /// For each head, a score that joins the softmax and has no value.
  std::optional<at::Tensor> sinks;

  int64_t first_key(int64_t position) const {
    return window > 0 ? std::max<int64_t>(position + 1 - window, 0) : 0;
  }
};

/// Adds the keys and values of the current `PagedBatch` to its cache, and returns their causal
/// attention, as [1, tokens, heads, width]. The inputs are [1, heads, tokens, width], and keys and
/// values may have fewer heads. In float32 on a CPU, a token's bits do not depend on its batch.
at::Tensor paged_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           int64_t layer, double scale, int64_t window, double softcap,
                           const std::optional<at::Tensor>& sinks);

/// The same with torch's ops, for any device and dtype. It gathers the keys and values.
at::Tensor portable_paged_attention(const at::Tensor& query, const at::Tensor& key,
                                    const at::Tensor& value, const AttentionOptions& options,
                                    PagedBatch& batch);

}  // namespace tugline
