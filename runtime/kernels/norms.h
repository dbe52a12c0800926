#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <tuple>

/// The portable ops for `native_layer_norm`, `native_group_norm` and their backwards. Only the
/// CPU's kernels take a 16-bit input with float32 parameters, which autocast gives them, or a group
/// norm's input with its channels last. These convert such inputs, and call the device's kernels.
namespace tugline {

using NormResults = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

NormResults normalize_layer(const at::Tensor& input, at::IntArrayRef shape,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, double epsilon);

NormResults normalize_layer_backward(const at::Tensor& gradient, const at::Tensor& input,
                                     at::IntArrayRef shape, const at::Tensor& mean,
                                     const at::Tensor& inverse_deviation,
                                     const std::optional<at::Tensor>& weight,
                                     const std::optional<at::Tensor>& bias,
                                     std::array<bool, 3> wanted);

NormResults normalize_groups(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                             const std::optional<at::Tensor>& bias, int64_t batch, int64_t channels,
                             int64_t pixels, int64_t groups, double epsilon);

NormResults normalize_groups_backward(const at::Tensor& gradient, const at::Tensor& input,
                                      const at::Tensor& mean, const at::Tensor& inverse_deviation,
                                      const std::optional<at::Tensor>& weight, int64_t batch,
                                      int64_t channels, int64_t pixels, int64_t groups,
                                      std::array<bool, 3> wanted);

}  // namespace tugline
