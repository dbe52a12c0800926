#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace tugline {

/// Computes what libtorch's CPU flash attention does, for float32 tensors [batch, heads, length,
/// width] with equal numbers of heads. The output's dimensions lie in the order of `strides`,
/// which are four strides of an example.
std::tuple<at::Tensor, at::Tensor> short_attention(const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value, bool is_causal,
                                                   const std::optional<at::Tensor>& mask,
                                                   std::optional<double> scale,
                                                   c10::IntArrayRef strides);

/// `strides` has four strides for each of the three gradients.
std::tuple<at::Tensor, at::Tensor, at::Tensor> short_attention_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& logsumexp, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> scale, c10::IntArrayRef strides);

}  // namespace tugline
