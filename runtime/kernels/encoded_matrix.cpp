#include "runtime/kernels/encoded_matrix.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/stack.h>

#include <numeric>

namespace tugline {
namespace {

/// Pads the last dimension with zeros, and splits it into groups.
at::Tensor in_groups_of(int64_t size, const at::Tensor& x) {
  const int64_t groups = cpu::ceil_div(x.size(-1), size);
  const int64_t padding = groups * size - x.size(-1);
  return (padding > 0 ? at::constant_pad_nd(x, {0, padding}) : x).unflatten(-1, {groups, size});
}

at::Tensor join_ranges(const at::Tensor& x, int64_t dim,
                       const std::vector<std::pair<int64_t, int64_t>>& ranges, int64_t unit = 1) {
  std::vector<at::Tensor> parts;
  parts.reserve(ranges.size());
  for (const auto& [begin, end] : ranges)
    parts.push_back(x.slice(dim, begin / unit, begin < end ? cpu::ceil_div(end, unit) : 0));
  return at::cat(parts, dim).contiguous();
}

}  // namespace

cpu::Encoding EncodedMatrix::encoding() const {
  const at::ScalarType dtype = values.scalar_type();
  if (dtype == at::kByte) return cpu::Encoding::kInt4;
  if (dtype == at::kChar) return cpu::Encoding::kInt8;
  if (dtype == at::kHalf) return cpu::Encoding::kFloat16;
  if (dtype == at::kBFloat16) return cpu::Encoding::kBfloat16;
  TORCH_CHECK(dtype == at::kFloat, "a matrix cannot be encoded as ", dtype);
  return cpu::Encoding::kFloat32;
}

EncodedMatrix EncodedMatrix::slice(int64_t dim,
                                   const std::vector<std::pair<int64_t, int64_t>>& ranges) const {
  if (dim != values.dim() - 1)
    return {join_ranges(values, dim, ranges), join_ranges(scales, dim, ranges), depth, group_depth};
  int64_t unit = group_depth;
  int64_t size = 0;
  for (const auto& [begin, end] : ranges) {
    // Only the last group may be incomplete.
    unit = std::gcd(unit, std::gcd(begin, size));
    size += end - begin;
  }
  const at::Tensor part = encoding() == cpu::Encoding::kInt4
                              ? join_nibbles(join_ranges(split_nibbles(values, depth), dim, ranges))
                              : join_ranges(values, dim, ranges);
  return {part, join_ranges(scales.repeat_interleave(group_depth / unit, dim), dim, ranges, unit),
          size, unit};
}

at::Tensor join_nibbles(const at::Tensor& values) {
  const at::Tensor pairs = in_groups_of(2, values);
  return pairs.select(-1, 0).add(pairs.select(-1, 1), 16).contiguous();
}

at::Tensor split_nibbles(const at::Tensor& bytes, int64_t count) {
  return at::stack({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, -1)
      .flatten(-2)
      .narrow(-1, 0, count);
}

at::Tensor dequantize(const at::Tensor& values, const std::optional<at::Tensor>& scales,
                      int64_t depth, int64_t group_depth, at::ScalarType dtype,
                      const std::optional<at::Tensor>& indices) {
  auto wanted = [&](const at::Tensor& x) { return indices ? at::embedding(x, *indices) : x; };
  at::Tensor result = wanted(values);
  if (scales) {
    TORCH_CHECK(group_depth > 0, "a group cannot have the depth ", group_depth);
    const bool is_int4 = values.scalar_type() == at::kByte;
    const at::Tensor words = wanted(*scales).unsqueeze(-1);
    if (is_int4) result = split_nibbles(result, depth);
    result = in_groups_of(group_depth, result).to(at::kFloat, false, true);
    if (is_int4)
      result.sub_(words.view(at::kShort).bitwise_and(cpu::kZeroPointMask), cpu::kZeroPointStep);
    result = result.mul_(words).flatten(-2).narrow(-1, 0, depth);
  }
  result = result.to(dtype).contiguous();
  return indices ? result : result.transpose(-1, -2);
}

}  // namespace tugline
