#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

/// Fused ops of a served transformer, for float32 on the CPU. Each row is computed by itself.
namespace tugline {

/// `x * rsqrt(mean(x², -1) + epsilon) * weight`, with the order of `x` in memory.
at::Tensor rms_normalize(const at::Tensor& x, const std::optional<at::Tensor>& weight,
                         double epsilon);

/// Rotary position embedding: `x * cos + cat(-x[..., half:], x[..., :half]) * sin`. The result is
/// contiguous. `x` has four dimensions, and the other two broadcast to it.
at::Tensor rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

}  // namespace tugline
