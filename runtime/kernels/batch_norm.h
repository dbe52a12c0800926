#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace tugline {

/// `aten::native_batch_norm` in training, of float32 or 16-bit images in row-major order.
std::tuple<at::Tensor, at::Tensor, at::Tensor> normalize_batch(
    const at::Tensor& images, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& running_mean,
    const std::optional<at::Tensor>& running_variance, double momentum, double epsilon);

/// Returns the gradients of the images, the weight and the bias.
std::tuple<at::Tensor, at::Tensor, at::Tensor> normalize_batch_backward(
    const at::Tensor& gradient, const at::Tensor& images, const std::optional<at::Tensor>& weight,
    const at::Tensor& mean, const at::Tensor& inverse_deviation);

}  // namespace tugline
