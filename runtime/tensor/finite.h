#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace tugline {

/// Returns the index of the first tensor with an infinity or a NaN. It synchronises a GPU once.
std::optional<size_t> first_not_finite(const std::vector<at::Tensor>& tensors);

bool has_nan(const at::Tensor& tensor);

}  // namespace tugline
