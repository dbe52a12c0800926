#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/kernels/matmul_kernel.h"

namespace tugline {

/// Whether this libtorch was built with oneDNN.
bool has_onednn_product();

/// `left @ right`, plus a bias of one row. Either factor may be given transposed. `kernel` is a
/// `MatmulKernel`, and all but BLAS need float32 on the CPU.
at::Tensor product(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                   const at::Tensor& right, bool transposes_left, bool transposes_right,
                   int64_t kernel);

/// That float32 product, with 0 wherever `gate`, or else the product itself, is at most 0: a ReLU,
/// or its gradient.
at::Tensor rectified_product(const std::optional<at::Tensor>& bias, const at::Tensor& left,
                             const at::Tensor& right, bool transposes_left, bool transposes_right,
                             int64_t kernel, const std::optional<at::Tensor>& gate);

/// A product, added to `sum`. If that is contiguous, it may have any shape.
void add_product(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                 bool transposes_left, bool transposes_right, int64_t kernel);

}  // namespace tugline
