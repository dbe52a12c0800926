#pragma once

#include <cstddef>

#include "runtime/kernels/cpu/int8_encoding.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

/// A weight is `(value - zero) * scale`, for a value from 0 to 15. The group's scale is a float16,
/// whose low bits are also its zero point: see `kZeroPointMask`. A byte holds a column of the
/// panel's left half in its low bits, and one of the right half in its high bits.
struct Int4Decoder {
  static constexpr int64_t kScaleBytes = kPanelWidth * sizeof(Float16);
  static constexpr int64_t kRowBytes = kPanelWidth / 2;

  Tile<1> scales;
  Tile<1> offsets;

  TUGLINE_SIMD_INLINE static Int4Decoder of_group(const std::byte* scales) {
    Int4Decoder decoder;  // NOLINT(*-member-init)
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; ++half) {
      Halves words;
      std::memcpy(&words, scales + half * sizeof words, sizeof words);
      const Floats scale = widen(words, Float16{});
      const Floats zero = to_floats(Integers(extend(words) & kZeroPointMask));
      decoder.offsets[half] = zero * -kZeroPointStep * scale;
      // The high bits are not shifted down, which saves an instruction for each row.
      decoder.scales[half] = half == 0 ? scale : scale * (1.F / 16);
    }
    return decoder;
  }

  TUGLINE_SIMD_INLINE Tile<1> decode(const std::byte* row) const {
    const Integers bytes = load_bytes(row);
    return {to_floats(bytes & 0x0f) * scales[0] + offsets[0],
            to_floats(bytes & 0xf0) * scales[1] + offsets[1]};
  }
};

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
