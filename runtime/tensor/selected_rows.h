#pragma once

#include <ATen/core/Tensor.h>

/// Row-sparse tensors, such as an embedding's gradient: sparse COO with one sparse dimension.
namespace tugline {

bool holds_selected_rows(const at::Tensor& tensor);

/// The result aliases `ids`, whose sizes are [1, n], and `rows`. Throws if their sizes do not
/// match, or if an id is out of range.
at::Tensor selected_rows(const at::Tensor& ids, const at::Tensor& rows, int64_t height,
                         bool coalesced);

/// Returns an empty row-sparse tensor, for a kernel to resize.
at::Tensor no_rows(c10::TensorOptions options);

}  // namespace tugline
