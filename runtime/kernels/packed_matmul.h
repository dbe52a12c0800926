#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/kernels/cpu/kernels.h"

/// Matmuls with a constant float32 weight that is packed once, as a tensor of sizes [panel, row,
/// column within the panel]. A BLAS would repack the whole weight in every call, and its own packed
/// formats are opaque, so a tied embedding could not read them.
namespace tugline {

using cpu::Activation;

/// False for all matrices on a CPU without AVX2, and under `TUGLINE_MATMUL=blas`.
bool is_worth_packing(const at::Tensor& matrix);

/// Returns the panels. The last one is padded with zeros.
at::Tensor pack_matrix(const at::Tensor& matrix);

/// `activation(rows @ matrix + bias).view(sizes) + addend`. `addend_is_first` swaps the operands of
/// that sum, whose order decides the result's strides.
at::Tensor packed_matmul(const at::Tensor& rows, const at::Tensor& panels, int64_t columns,
                         const std::optional<at::Tensor>& bias, int64_t activation,
                         at::OptionalIntArrayRef sizes, const std::optional<at::Tensor>& addend,
                         bool addend_is_first);

/// `embedding(matrix.t(), indices)`, for an embedding that is tied to a packed weight.
at::Tensor packed_lookup(const at::Tensor& panels, int64_t columns, const at::Tensor& indices);

}  // namespace tugline
