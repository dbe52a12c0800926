#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/kernels/cpu/kernels.h"

/// Helpers for the ops that take bfloat16 and float16 tensors.
namespace tugline {

inline bool is_half(c10::ScalarType dtype) { return dtype == at::kBFloat16 || dtype == at::kHalf; }
inline bool is_half(const at::Tensor& tensor) { return is_half(tensor.scalar_type()); }

inline cpu::Half half_format(c10::ScalarType dtype) {
  return dtype == at::kHalf ? cpu::Half::kFloat16 : cpu::Half::kBfloat16;
}

inline uint16_t* halves_of(const at::Tensor& tensor) {
  return static_cast<uint16_t*>(tensor.data_ptr());
}

/// Whether libtorch multiplies matrices of that dtype with instructions for it on this CPU.
bool has_half_instructions(c10::ScalarType dtype);

/// Returns a CPU tensor as a contiguous float32 one. It copies only if it must.
at::Tensor widened(const at::Tensor& tensor);
/// Returns a contiguous float32 CPU tensor in that dtype, which may also be float32.
at::Tensor narrowed(const at::Tensor& floats, c10::ScalarType dtype);

/// `sum += addend` on the CPU, for a contiguous float32 sum and as many 16-bit numbers.
void add_halves(const at::Tensor& sum, const at::Tensor& addend);

/// Fills `copy` as `weight.to(copy.dtype)` would. It keeps its memory if that has the right layout.
void cast_into(const at::Tensor& copy, const at::Tensor& weight);

}  // namespace tugline
