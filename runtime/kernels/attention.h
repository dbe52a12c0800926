#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

/// The portable ops for `_scaled_dot_product_flash_attention_for_cpu` and its backward. They call
/// libtorch's fused kernels where the device has them and they accept the inputs, and
/// otherwise use matmuls. Tensors are [batch, heads, length, width].
namespace tugline {

/// Returns the output, and each row's logsumexp. Both are 0 for a fully masked row.
std::tuple<at::Tensor, at::Tensor> attend(const at::Tensor& query, const at::Tensor& key,
                                          const at::Tensor& value, double dropout, bool causal,
                                          const std::optional<at::Tensor>& mask,
                                          std::optional<double> scale);

/// Returns the gradients of the query, the key and the value.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attend_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& logsumexp, double dropout,
    bool causal, const std::optional<at::Tensor>& mask, std::optional<double> scale);

}  // namespace tugline
