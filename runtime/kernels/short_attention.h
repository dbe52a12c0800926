#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace tugline {

/// As libtorch's flash attention for the CPU, of float32 tensors [batch, heads, length, width] with
/// as many heads each. `strides` has the output's four.
std::tuple<at::Tensor, at::Tensor> short_attention(const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value, bool is_causal,
                                                   const std::optional<at::Tensor>& mask,
                                                   std::optional<double> scale,
                                                   c10::IntArrayRef strides);

/// `strides` has four for each of the three gradients.
std::tuple<at::Tensor, at::Tensor, at::Tensor> short_attention_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& log_sums, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> scale, c10::IntArrayRef strides);

}  // namespace tugline
