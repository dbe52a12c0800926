#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "messages/program.pb.h"

/// A captured program assumes the strides and aliasing that its tensors had at capture. Tensors
/// that come from user code may have lost either.
namespace tugline {

c10::IntArrayRef sizes_of(const pb::Variable& variable);

/// Returns a view of that storage, on its device, without going through the dispatcher.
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

/// Moves views that aliased each other at capture back onto one storage, so that a write to each
/// shows in all. State tensors keep their storage.
void restore_aliasing(const std::vector<View>& views);

}  // namespace tugline
