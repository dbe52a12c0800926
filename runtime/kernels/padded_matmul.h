#pragma once

#include <ATen/core/Tensor.h>

namespace tugline {

/// `left @ right`, by way of factors that are padded with zeros to `kMatmulAlignment`. The result
/// may have gaps.
at::Tensor padded_matmul(const at::Tensor& left, const at::Tensor& right);

}  // namespace tugline
