#pragma once

#include <cstdint>
#include <cstring>

/// Arithmetic on several floats at once, in the compiler's portable vectors. A unit gets one width:
/// that of AVX2, unless it first defines these three.
#ifndef TUGLINE_LANES
#define TUGLINE_LANES 8
#define TUGLINE_LANES_NAME avx2
#define TUGLINE_LANES_TARGET "avx2,fma"
#endif

// A function with one of these marks may run only on a CPU that has the target.
#ifdef __x86_64__
#define TUGLINE_ON_LANES __attribute__((target(TUGLINE_LANES_TARGET)))
#else
#define TUGLINE_ON_LANES
#endif
#define TUGLINE_INLINE_ON_LANES TUGLINE_ON_LANES __attribute__((always_inline)) inline

namespace tugline::vector::TUGLINE_LANES_NAME {

inline constexpr int64_t kLanes = TUGLINE_LANES;
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Four = float __attribute__((vector_size(4 * sizeof(float))));
using Bits = uint32_t __attribute__((vector_size(kLanes * sizeof(float))));

/// The first `count` lanes; the others are 0.
TUGLINE_INLINE_ON_LANES Floats load(const float* source, int64_t count = kLanes) {
  Floats x{};
  std::memcpy(&x, source, count * sizeof(float));
  return x;
}

/// For a value with several uses, for each of which GCC would otherwise load it again.
TUGLINE_INLINE_ON_LANES Floats load_once(const float* source) {
  Floats x = load(source);
#if defined(__x86_64__) && !defined(__clang__) && !defined(TUGLINE_LANES_SPAN_REGISTERS)
  asm("" : "+v"(x));
#endif
  return x;
}

TUGLINE_INLINE_ON_LANES void store(float* target, Floats x, int64_t count = kLanes) {
  std::memcpy(target, &x, count * sizeof(float));
}

TUGLINE_INLINE_ON_LANES float sum_of(Floats x) {
  Four sum{};
#pragma GCC unroll 4
  for (int64_t lane = 0; lane < kLanes; lane += 4)
    sum += Four{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Both keep a NaN.
TUGLINE_INLINE_ON_LANES Floats at_least(Floats x, float least) { return x < least ? least : x; }
TUGLINE_INLINE_ON_LANES Floats at_most(Floats x, float most) { return x > most ? most : x; }

/// Within 2 units in the last place, for x from -87 to 88.
TUGLINE_INLINE_ON_LANES Floats exp(Floats x) {
  // Adding this rounds to an integer, which is then in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Floats rounded = x * 1.44269504F + kRounder;
  const Floats doublings = rounded - kRounder;
  // ln 2 in two parts, so that the first product is exact.
  const Floats rest = x - doublings * 0.693359375F + doublings * 2.12194440e-4F;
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
TUGLINE_INLINE_ON_LANES Floats gated(Floats x, Floats gate) {
  const Floats result = x / (1.F + exp(at_most(at_least(-gate, -80), 88)));
  return gate < -88.F ? x * 0.F : result;
}

TUGLINE_INLINE_ON_LANES Floats tanh(Floats x) {
  // Near 0 the formula with exp would cancel, and Taylor's series is short.
  const Floats square = x * x;
  Floats series = square * (-1382.F / 155925) + 62.F / 2835;
  series = series * square - 17.F / 315;
  series = series * square + 2.F / 15;
  series = series * square - 1.F / 3;
  const Floats power = exp(at_most(at_least(x + x, -40), 40));
  return square < 0.1F ? x + x * square * series : (power - 1.F) / (power + 1.F);
}

inline constexpr float kGeluSlope = 1.59576912F;
inline constexpr float kGeluBend = kGeluSlope * 0.044715F;

TUGLINE_INLINE_ON_LANES Floats tanh_gelu(Floats x) {
  return gated(x, x * (kGeluSlope + kGeluBend * x * x));
}

TUGLINE_INLINE_ON_LANES Floats tanh_gelu_slope(Floats x) {
  const Floats gate = gated(Floats{} + 1.F, x * (kGeluSlope + kGeluBend * x * x));
  return gate + x * gate * (1.F - gate) * (kGeluSlope + 3 * kGeluBend * x * x);
}

/// The normal distribution's mass beyond `size`, over exp(-size² / 2). It is Abramowitz and
/// Stegun's formula 7.1.26, as in libtorch's own vector code.
TUGLINE_INLINE_ON_LANES Floats normal_tail(Floats size) {
  const Floats t = 1.F / (1.F + 0.3275911F * 0.70710678F * size);
  Floats series = t * 1.061405429F - 1.453152027F;
  series = series * t + 1.421413741F;
  series = series * t - 0.284496736F;
  series = series * t + 0.254829592F;
  return 0.5F * t * series;
}

TUGLINE_INLINE_ON_LANES Floats gelu(Floats x) {
  const Floats size = at_most(x < 0.F ? -x : x, 12);
  return at_least(x, 0) - size * normal_tail(size) * exp(-0.5F * size * size);
}

TUGLINE_INLINE_ON_LANES Floats gelu_slope(Floats x) {
  const Floats size = at_most(x < 0.F ? -x : x, 12);
  const Floats on_the_left = (normal_tail(size) - 0.39894228F * size) * exp(-0.5F * size * size);
  return x < 0.F ? on_the_left : 1.F - on_the_left;
}

}  // namespace tugline::vector::TUGLINE_LANES_NAME
