#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

/// Helpers for the ops that hand float32 CPU tensors to the kernels of cpu/.
namespace tugline {

/// Allocates a contiguous tensor without the dispatcher, which costs more than a small kernel.
inline at::Tensor new_floats(c10::IntArrayRef sizes) {
  return at::detail::empty_cpu(sizes, at::kFloat);
}

inline const float* floats_of(const at::Tensor& tensor) { return tensor.const_data_ptr<float>(); }

}  // namespace tugline
