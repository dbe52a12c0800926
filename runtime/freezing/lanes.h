#pragma once

#include <cstdint>
#include <cstring>

/// Arithmetic on several floats at once, in the compiler's portable vectors.

// A function with one of these marks may run only where `lanes::are_supported()`.
#ifdef __x86_64__
#define TUGLINE_ON_LANES __attribute__((target("avx2,fma")))
#else
#define TUGLINE_ON_LANES
#endif
#define TUGLINE_INLINE_ON_LANES TUGLINE_ON_LANES __attribute__((always_inline)) inline

namespace tugline::lanes {

inline constexpr int64_t kCount = 8;
using Floats = float __attribute__((vector_size(kCount * sizeof(float))));
using Bits = uint32_t __attribute__((vector_size(kCount * sizeof(float))));

/// Other CPUs keep libtorch's kernels.
inline bool are_supported() {
#ifdef __x86_64__
  return static_cast<bool>(__builtin_cpu_supports("avx2")) &&
         static_cast<bool>(__builtin_cpu_supports("fma"));
#else
  return false;
#endif
}

/// The first `count` lanes; the others are 0.
TUGLINE_INLINE_ON_LANES Floats load(const float* source, int64_t count = kCount) {
  Floats x{};
  std::memcpy(&x, source, count * sizeof(float));
  return x;
}

TUGLINE_INLINE_ON_LANES void store(float* target, Floats x, int64_t count = kCount) {
  std::memcpy(target, &x, count * sizeof(float));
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

TUGLINE_INLINE_ON_LANES Floats tanh_gelu(Floats x) {
  constexpr float kSlope = 1.59576912F;
  return gated(x, x * (kSlope + kSlope * 0.044715F * x * x));
}

/// With erfc by Abramowitz and Stegun's formula 7.1.26, as in libtorch's own vector code.
TUGLINE_INLINE_ON_LANES Floats gelu(Floats x) {
  const Floats size = at_most(x < 0.F ? -x : x, 12);
  const Floats t = 1.F / (1.F + 0.3275911F * 0.70710678F * size);
  Floats series = t * 1.061405429F - 1.453152027F;
  series = series * t + 1.421413741F;
  series = series * t - 0.284496736F;
  series = series * t + 0.254829592F;
  const Floats minus_half = size * -0.5F;
  return at_least(x, 0) + minus_half * t * series * exp(minus_half * size);
}

}  // namespace tugline::lanes
