#pragma once

#include <ATen/core/Tensor.h>

/// Some rows of a tall tensor whose other rows are zero. To libtorch they are a sparse COO tensor
/// with one sparse dimension.
namespace tugline {

bool holds_selected_rows(const at::Tensor& tensor);

/// It shares the memory of `ids`, whose sizes are [1, n], and of `rows`.
/// Throws if they do not fit each other, or an id is out of range.
at::Tensor selected_rows(const at::Tensor& ids, const at::Tensor& rows, int64_t height,
                         bool coalesced);

/// Of height 0, for a kernel to resize.
at::Tensor no_rows(c10::TensorOptions options);

}  // namespace tugline
