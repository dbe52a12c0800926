#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/kernels/tiles.h"

/// Products with a constant float32 matrix, which is stored as panels: [panel, row, column within
/// the panel]. A BLAS would copy the whole matrix into such an order in every call, and its
/// own packed forms are opaque, so that a tied embedding could not read them.
namespace tugline {

/// False for all matrices on a CPU without AVX2, and under `TUGLINE_MATMUL=blas`.
bool is_worth_packing(const at::Tensor& matrix);

/// Zeros fill the last panel.
at::Tensor pack_matrix(const at::Tensor& matrix);

/// `activation(rows @ matrix + bias).view(sizes) + addend`. The order of that sum decides the
/// result's strides.
at::Tensor packed_product(const at::Tensor& rows, const at::Tensor& panels, int64_t columns,
                          const std::optional<at::Tensor>& bias, int64_t activation,
                          at::OptionalIntArrayRef sizes, const std::optional<at::Tensor>& addend,
                          bool addend_is_first);

/// `embedding(matrix.t(), indices)`, for an embedding that is tied to a product's matrix.
at::Tensor packed_lookup(const at::Tensor& panels, int64_t columns, const at::Tensor& indices);

}  // namespace tugline
