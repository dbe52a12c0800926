#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>
#include <vector>

#include "runtime/kernels/cpu/kernels.h"

namespace tugline {

/// A matmul's weight in one of the encodings, or a stack of such weights, as experts have. It has
/// the layout of a linear layer's weight, [..., columns, depth], and groups run along the depth.
/// docs/quantization.md describes the numbers, which exports store in this form.
struct EncodedMatrix {
  /// Floats, int8, or uint8 with two 4-bit values in each byte, the first in its low bits.
  at::Tensor values;
  /// For integers, one for each group: bfloat16 for int8, and float16 for int4.
  at::Tensor scales;
  int64_t depth;
  int64_t group_depth = cpu::kGroupDepth;

  cpu::Encoding encoding() const;
  int64_t columns() const { return values.size(-2); }

  /// Copies ranges of a dimension of a quantised matrix. Where they cut through groups, the groups
  /// get smaller and their scales repeat, so every weight keeps its value.
  EncodedMatrix slice(int64_t dim, const std::vector<std::pair<int64_t, int64_t>>& ranges) const;
};

/// Between one 4-bit value in each byte, and two, along the last dimension.
at::Tensor join_nibbles(const at::Tensor& values);
at::Tensor split_nibbles(const at::Tensor& bytes, int64_t count);

/// Decodes such a matrix on any device. It returns a matmul's right factor, [..., depth, columns],
/// or with `indices` only those columns, as an embedding does.
at::Tensor dequantize(const at::Tensor& values, const std::optional<at::Tensor>& scales,
                      int64_t depth, int64_t group_depth, at::ScalarType dtype,
                      const std::optional<at::Tensor>& indices);

}  // namespace tugline
