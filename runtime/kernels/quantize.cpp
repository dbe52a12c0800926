#include "runtime/kernels/quantize.h"

#include <ATen/ops/empty.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

using Lanes = float __attribute__((vector_size(16)));
constexpr size_t kLaneCount = sizeof(Lanes) / sizeof(float);
constexpr float kLargestInt8 = 127;
constexpr float kLargestInt4 = 15;

/// The nearest integer in that range.
template <class Number>
Number nearest_level(Number x, float least, float most) {
  constexpr float kRounder = 0x1.8p23F;
  x = x > least ? x : Number{} + least;
  x = x < most ? x : Number{} + most;
  return x + kRounder - kRounder;
}

/// Returns the bits of the scale.
uint16_t quantize_to_int8(std::span<const float> group, uint8_t* values) {
  float largest = 0;
  for (const float x : group) largest = std::max(largest, std::abs(x));
  c10::BFloat16 scale = largest / kLargestInt8;
  // Rounding the scale up clips nothing.
  if (static_cast<float>(scale) * kLargestInt8 < largest) ++scale.x;
  for (const float x : group) {
    const float level = x == 0 ? 0 : x / static_cast<float>(scale);
    *values++ = static_cast<int8_t>(nearest_level(level, -kLargestInt8, kLargestInt8));
  }
  return scale.x;
}

struct Int4Scale {
  explicit Int4Scale(uint16_t bits)
      : step(c10::Half(bits, c10::Half::from_bits())),
        inverse(step != 0 ? 1 / step : 0),
        zero(static_cast<float>(bits & cpu::kZeroPointMask) * cpu::kZeroPointStep) {}

  template <class Number>
  Number level_of(Number x) const {
    return nearest_level(x * inverse + zero, 0, kLargestInt4);
  }

  float step;
  float inverse;
  float zero;
};

/// Tries the scales and zero points around those that just cover the group, and returns the bits of
/// the pair with the least squared error. Large weights matter more to a model, and count more.
uint16_t quantize_to_int4(std::span<const float> group, uint8_t* values) {
  constexpr int kSmallerSteps = 6, kLargerSteps = 2, kZeroSteps = 2;
  constexpr int kZeroPoints = cpu::kZeroPointMask + 1;
  constexpr int kSignBit = 0x8000;
  float least = 0, most = 0, squares = 0;
  for (const float x : group) {
    least = std::min(least, x);
    most = std::max(most, x);
    squares += x * x;
  }
  if (least == most) {
    std::fill_n(values, group.size(), 0);
    return 0;
  }
  const float typical = std::sqrt(squares / static_cast<float>(group.size()));
  std::array<Lanes, cpu::kGroupDepth / kLaneCount> weights{}, importance{};
  for (size_t i = 0; i < group.size(); ++i) {
    weights[i / kLaneCount][i % kLaneCount] = group[i];
    importance[i / kLaneCount][i % kLaneCount] = typical + std::abs(group[i]);
  }
  const int sign = most + least < 0 ? kSignBit : 0;
  const int covering = c10::Half((most - least) / kLargestInt4).x / kZeroPoints;
  uint16_t best = 0;
  float least_error = std::numeric_limits<float>::infinity();
  for (int size = std::max(covering - kSmallerSteps, 0); size <= covering + kLargerSteps; ++size) {
    const int high_bits = sign | size * kZeroPoints;
    const float middle = (most + least) / 2 * Int4Scale(high_bits + kZeroPoints / 2).inverse;
    const int centred =
        static_cast<int>(nearest_level((kLargestInt4 / 2 - middle) / cpu::kZeroPointStep,
                                       kZeroSteps, cpu::kZeroPointMask - kZeroSteps));
    for (int zero = centred - kZeroSteps; zero <= centred + kZeroSteps; ++zero) {
      const Int4Scale scale(high_bits + zero);
      Lanes errors{};
      for (size_t i = 0; i < weights.size(); ++i) {
        const Lanes miss = (scale.level_of(weights[i]) - scale.zero) * scale.step - weights[i];
        errors += miss * miss * importance[i];
      }
      if (const float error = (errors[0] + errors[1]) + (errors[2] + errors[3]);
          error < least_error) {
        least_error = error;
        best = high_bits + zero;
      }
    }
  }
  const Int4Scale scale(best);
  for (const float x : group) *values++ = static_cast<uint8_t>(scale.level_of(x));
  return best;
}

bool suits_float16_scales(const at::Tensor& matrix) {
  const auto [least, most] = matrix.aminmax();
  const float largest = std::max(-least.item<float>(), most.item<float>());
  return largest >= 0x1p-8F && largest <= 0x1p16F;
}

}  // namespace

EncodedMatrix quantize(const at::Tensor& matrix, cpu::Encoding encoding) {
  const bool is_int4 = encoding == cpu::Encoding::kInt4 && suits_float16_scales(matrix);
  const int64_t depth = matrix.size(-1);
  const int64_t groups = cpu::ceil_div(depth, cpu::kGroupDepth);
  std::vector<int64_t> sizes = matrix.sizes().vec();
  const at::Tensor values = at::empty(sizes, is_int4 ? at::kByte : at::kChar);
  sizes.back() = groups;
  const at::Tensor scales = at::empty(sizes, is_int4 ? at::kHalf : at::kBFloat16);
  const at::Tensor floats = matrix.to(at::kFloat).contiguous();
  const auto* source = floats.const_data_ptr<float>();
  auto* value_bytes = static_cast<uint8_t*>(values.mutable_data_ptr());
  auto* scale_bits = static_cast<uint16_t*>(scales.mutable_data_ptr());
  parallel_for_ranges(scales.numel(), cpu::kGroupDepth, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t start = index % groups * cpu::kGroupDepth;
      const int64_t offset = index / groups * depth + start;
      const std::span group(source + offset, std::min(cpu::kGroupDepth, depth - start));
      scale_bits[index] =
          (is_int4 ? quantize_to_int4 : quantize_to_int8)(group, value_bytes + offset);
    }
  });
  return {is_int4 ? join_nibbles(values) : values, scales, depth};
}

}  // namespace tugline
