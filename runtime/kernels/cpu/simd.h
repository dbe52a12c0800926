#pragma once

#include <cstdint>
#include <cstring>

/// SIMD arithmetic in the compiler's vector extensions. A translation unit has one width: AVX2's,
/// unless it first defines these three macros.
#ifndef TUGLINE_SIMD_WIDTH
#define TUGLINE_SIMD_WIDTH 8
#define TUGLINE_SIMD_NAMESPACE avx2
#define TUGLINE_SIMD_TARGET "avx2,fma,f16c"
#endif

// A function with one of these attributes may run only on a CPU that supports the target.
#ifdef __x86_64__
#define TUGLINE_SIMD __attribute__((target(TUGLINE_SIMD_TARGET)))
#else
#define TUGLINE_SIMD
#endif
#if defined(__x86_64__) && TUGLINE_SIMD_WIDTH > 4 && !defined(TUGLINE_SIMD_EMULATED)
#define TUGLINE_SIMD_INTRINSICS
#include <immintrin.h>
#endif
#define TUGLINE_SIMD_INLINE TUGLINE_SIMD __attribute__((always_inline)) inline

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline constexpr int64_t kSimdWidth = TUGLINE_SIMD_WIDTH;
using Floats = float __attribute__((vector_size(kSimdWidth * sizeof(float))));
using Four = float __attribute__((vector_size(4 * sizeof(float))));
using Bits = uint32_t __attribute__((vector_size(kSimdWidth * sizeof(float))));

/// Loads `count` floats, and fills the rest with zeros.
TUGLINE_SIMD_INLINE Floats load(const float* source, int64_t count = kSimdWidth) {
  Floats x{};
  std::memcpy(&x, source, count * sizeof(float));
  return x;
}

/// Keeps the value in a register. GCC would otherwise load it again for each use.
TUGLINE_SIMD_INLINE Floats load_once(const float* source) {
  Floats x = load(source);
#if defined(__x86_64__) && !defined(__clang__) && !defined(TUGLINE_SIMD_EMULATED)
  asm("" : "+v"(x));
#endif
  return x;
}

TUGLINE_SIMD_INLINE void store(float* target, Floats x, int64_t count = kSimdWidth) {
  std::memcpy(target, &x, count * sizeof(float));
}

TUGLINE_SIMD_INLINE float sum_of(Floats x) {
  Four sum{};
#pragma GCC unroll 4
  for (int64_t lane = 0; lane < kSimdWidth; lane += 4)
    sum += Four{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Both propagate a NaN.
TUGLINE_SIMD_INLINE Floats at_least(Floats x, float least) { return x < least ? least : x; }
TUGLINE_SIMD_INLINE Floats at_most(Floats x, float most) { return x > most ? most : x; }

/// The error is within 2 ULP for x from -87 to 88.
TUGLINE_SIMD_INLINE Floats exp(Floats x) {
  // Adding this rounds to an integer, which is then in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Floats rounded = x * 1.44269504F + kRounder;
  const Floats exponent = rounded - kRounder;
  // ln 2 is split in two, so that the first multiplication is exact.
  const Floats rest = x - exponent * 0.693359375F + exponent * 2.12194440e-4F;
  Floats series = rest * (1.F / 5040) + 1.F / 720;
  series = series * rest + 1.F / 120;
  series = series * rest + 1.F / 24;
  series = series * rest + 1.F / 6;
  series = series * rest + 0.5F;
  series = series * rest + 1.F;
  series = series * rest + 1.F;
  return series * __builtin_bit_cast(Floats, (__builtin_bit_cast(Bits, rounded) + 127) << 23);
}

/// x * sigmoid(gate)
TUGLINE_SIMD_INLINE Floats gated(Floats x, Floats gate) {
  const Floats result = x / (1.F + exp(at_most(at_least(-gate, -80), 88)));
  return gate < -88.F ? x * 0.F : result;
}

TUGLINE_SIMD_INLINE Floats tanh(Floats x) {
  // Near 0 the formula with exp would cancel, and Taylor's series is short.
  const Floats square = x * x;
  Floats series = square * (-1382.F / 155925) + 62.F / 2835;
  series = series * square - 17.F / 315;
  series = series * square + 2.F / 15;
  series = series * square - 1.F / 3;
  const Floats power = exp(at_most(at_least(x + x, -40), 40));
  return square < 0.1F ? x + x * square * series : (power - 1.F) / (power + 1.F);
}

inline constexpr float kGeluLinear = 1.59576912F;
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

TUGLINE_SIMD_INLINE Floats tanh_gelu(Floats x) {
  return gated(x, x * (kGeluLinear + kGeluCubic * x * x));
}

TUGLINE_SIMD_INLINE Floats tanh_gelu_derivative(Floats x) {
  const Floats gate = gated(Floats{} + 1.F, x * (kGeluLinear + kGeluCubic * x * x));
  return gate + x * gate * (1.F - gate) * (kGeluLinear + 3 * kGeluCubic * x * x);
}

/// The normal distribution's mass beyond `size`, divided by exp(-size² / 2). It is Abramowitz and
/// Stegun's formula 7.1.26, as in libtorch's own vector code.
TUGLINE_SIMD_INLINE Floats normal_tail(Floats size) {
  const Floats t = 1.F / (1.F + 0.3275911F * 0.70710678F * size);
  Floats series = t * 1.061405429F - 1.453152027F;
  series = series * t + 1.421413741F;
  series = series * t - 0.284496736F;
  series = series * t + 0.254829592F;
  return 0.5F * t * series;
}

TUGLINE_SIMD_INLINE Floats gelu(Floats x) {
  const Floats size = at_most(x < 0.F ? -x : x, 12);
  return at_least(x, 0) - size * normal_tail(size) * exp(-0.5F * size * size);
}

TUGLINE_SIMD_INLINE Floats gelu_derivative(Floats x) {
  const Floats size = at_most(x < 0.F ? -x : x, 12);
  const Floats on_the_left = (normal_tail(size) - 0.39894228F * size) * exp(-0.5F * size * size);
  return x < 0.F ? on_the_left : 1.F - on_the_left;
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
