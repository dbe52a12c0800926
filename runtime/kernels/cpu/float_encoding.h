#pragma once

#include <array>
#include <cstddef>

#include "runtime/kernels/cpu/micro_kernels.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

/// Decodes panels of float32 or 16-bit numbers. Every decoder has these members: it is made from
/// the `kScaleBytes` before a group, and turns each `kRowBytes` of that group into float32.
///
/// Decoding is exact, so it gives the same bits however the compiler fuses its arithmetic.
template <class Number>
struct FloatDecoder {
  static constexpr int64_t kScaleBytes = 0;
  static constexpr int64_t kRowBytes = kPanelWidth * sizeof(Number);

  TUGLINE_SIMD_INLINE static FloatDecoder of_group(const std::byte* /*scales*/) { return {}; }

  TUGLINE_SIMD_INLINE Tile<1> decode(const std::byte* row) const {
    const auto* numbers = reinterpret_cast<const Number*>(row);
    return {load(numbers), load(numbers + kSimdWidth)};
  }
};

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
