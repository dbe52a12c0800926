#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <tuple>

namespace tugline {

/// The cross-entropy of the logits `hidden @ weight.T + bias`, with its gradients. It works on a
/// chunk of rows at a time, and so never holds all logits. It serves any device and dtype.
///
/// - `rows` gives the row of `hidden` for each target. Without it they correspond in order.
/// - The logits are multiplied by `scale`, and then become `cap * tanh(x)` unless `cap` is 0.
/// - `reduction` and `ignored` are those of `aten::nll_loss_forward`, and `dtype` is the loss's.
/// - `gradient` is that of the loss, and is divided by `count` if there is one.
/// - `wanted` asks for the gradients of `hidden`, `weight` and `bias`, which follow the loss.
/// - The weight's gradient is added to `weight_sum` if there is one. Otherwise it is returned, in
/// at
///   least single precision. With `transposes_sum` it has a column for each class, and not a row.
/// - `kernel` is a `MatmulKernel`.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> head_loss(
    const at::Tensor& hidden, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
    const at::Tensor& target, const std::optional<at::Tensor>& rows, double scale, double cap,
    int64_t reduction, int64_t ignored, c10::ScalarType dtype,
    const std::optional<at::Tensor>& gradient, const std::optional<at::Tensor>& count,
    std::array<bool, 3> wanted, const std::optional<at::Tensor>& weight_sum, bool transposes_sum,
    int64_t kernel);

/// Returns a column that holds the index of each row of the matrix.
at::Tensor row_indices(const at::Tensor& matrix);

}  // namespace tugline
