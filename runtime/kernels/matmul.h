#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/kernels/matmul_kernel.h"

/// Matmuls of strided tensors. Either operand may be given transposed. `kernel` is a
/// `MatmulKernel`.
namespace tugline {

/// Whether this libtorch was built with oneDNN.
bool has_onednn_matmul();

/// `left @ right + bias`, where the bias is one row.
at::Tensor strided_matmul(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                          const at::Tensor& right, bool transposes_left, bool transposes_right,
                          int64_t kernel);

/// The same on the CPU, followed by ReLU. With a `mask`, it is followed by ReLU's gradient instead:
/// the result is 0 wherever the mask is at most 0.
at::Tensor strided_matmul_relu(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                               const at::Tensor& right, bool transposes_left, bool transposes_right,
                               int64_t kernel, const std::optional<at::Tensor>& mask);

/// `sum += left @ right`. A contiguous `sum` may have any shape. It may be float32 for 16-bit
/// factors.
void accumulate_matmul(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                       bool transposes_left, bool transposes_right, int64_t kernel);

}  // namespace tugline
