#pragma once

#include <cstddef>

#include "runtime/kernels/cpu/micro_kernels.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

using Integers = int32_t __attribute__((vector_size(sizeof(Floats))));

/// Loads a signed byte into each lane. GCC would convert them lane by lane.
TUGLINE_SIMD_INLINE Integers load_bytes(const std::byte* source) {
#if defined(TUGLINE_SIMD_INTRINSICS) && TUGLINE_SIMD_WIDTH == 16
  return Integers(_mm512_maskz_cvtepi8_epi32(
      kAllLanes, _mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
#elif defined(TUGLINE_SIMD_INTRINSICS)
  return Integers(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
#else
  using Bytes = int8_t __attribute__((vector_size(kSimdWidth)));
  Bytes bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  return __builtin_convertvector(bytes, Integers);
#endif
}

TUGLINE_SIMD_INLINE Floats to_floats(Integers x) { return __builtin_convertvector(x, Floats); }

/// A weight is a signed byte times its group's bfloat16 scale.
struct Int8Decoder {
  static constexpr int64_t kScaleBytes = kPanelWidth * sizeof(Bfloat16);
  static constexpr int64_t kRowBytes = kPanelWidth;

  Tile<1> scales;

  TUGLINE_SIMD_INLINE static Int8Decoder of_group(const std::byte* scales) {
    const auto* numbers = reinterpret_cast<const Bfloat16*>(scales);
    return {{load(numbers), load(numbers + kSimdWidth)}};
  }

  TUGLINE_SIMD_INLINE Tile<1> decode(const std::byte* row) const {
    return {to_floats(load_bytes(row)) * scales[0],
            to_floats(load_bytes(row + kSimdWidth)) * scales[1]};
  }
};

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
