#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "messages/program.pb.h"

/// A captured program assumes the strides and the shared memory that its tensors had. Tensors that
/// have passed through a user's hands may have lost either.
namespace tugline {

c10::IntArrayRef sizes_of(const pb::Variable& variable);

/// A tensor on that memory, on whichever device it is. It passes no dispatcher.
at::Tensor view_of_memory(c10::Storage memory, caffe2::TypeMeta dtype, c10::IntArrayRef sizes,
                          c10::IntArrayRef strides, int64_t offset);

/// Throws a CONFIG error for a tensor that is sparse, nested or without values.
void check_dense(const at::Tensor& tensor, const std::string& name);

/// Throws a CONFIG error unless the tensor has the variable's dtype and sizes.
void check_fits(const at::Tensor& tensor, const pb::Variable& variable);

/// Whether it has the variable's strides wherever they matter, or cannot be compared with it.
bool has_captured_order(const at::Tensor& tensor, const pb::Variable& variable);

/// The tensor with the variable's strides. It is copied if it has others, or if `must_copy`.
at::Tensor with_captured_layout(const at::Tensor& tensor, const pb::Variable& variable,
                                bool must_copy);

struct View {
  at::Tensor* tensor;
  const pb::Variable* variable;
};

/// Puts views that were captured on one memory back on one, so that a write to each shows in all.
/// State stays where it is.
void rejoin(const std::vector<View>& views);

}  // namespace tugline
