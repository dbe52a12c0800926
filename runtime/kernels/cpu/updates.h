#pragma once

#include <array>
#include <variant>

#include "runtime/kernels/cpu/halves.h"

/// The optimisers for a 16-bit parameter. They compute in float32, in one pass over memory.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

using MomentValues = std::array<Floats, kMostMoments>;

TUGLINE_SIMD_INLINE Floats square_root(Floats x) {
#if defined(TUGLINE_SIMD_INTRINSICS) && TUGLINE_SIMD_WIDTH == 16
  return _mm512_maskz_sqrt_ps(kAllLanes, x);
#elif defined(TUGLINE_SIMD_INTRINSICS)
  return _mm256_sqrt_ps(x);
#else
  for (int64_t lane = 0; lane < kSimdWidth; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

TUGLINE_SIMD_INLINE Floats stepped(const SgdRule& r, Floats weights, Floats direction,
                                   MomentValues& moments) {
  if (r.momentum != 0) {
    moments[0] = r.is_first ? direction : moments[0] * r.momentum + direction * (1 - r.dampening);
    direction = r.nesterov ? direction + moments[0] * r.momentum : moments[0];
  }
  return weights - direction * r.lr;
}

TUGLINE_SIMD_INLINE Floats stepped(const AdamRule& r, Floats weights, Floats direction,
                                   MomentValues& moments) {
  moments[0] += (direction - moments[0]) * r.mean_rate;
  moments[1] = moments[1] * r.beta2 + direction * direction * r.square_rate;
  // Without AMSGrad there is no third moment, and it loads as 0.
  moments[2] = moments[2] > moments[1] ? moments[2] : moments[1];
  return weights * r.shrinkage -
         moments[0] * r.step_size / (square_root(moments[2]) * r.inverse_correction + r.eps);
}

template <HalfNumber Number, class Moment, class Rule>
TUGLINE_SIMD_INLINE void update_vector(const HalfUpdate& u, const Rule& rule, int64_t i,
                                       int64_t count) {
  Number* parameter = reinterpret_cast<Number*>(u.parameter) + i;
  Floats weights = load(parameter, count);
  if constexpr (!HalfNumber<Moment>) {
    const Floats master = load(u.master + i, count);
    weights = rounded_to<Number>(master) == weights ? master : weights;
  }
  MomentValues moments{};
#pragma GCC unroll 3
  for (size_t m = 0; m < kMostMoments; ++m) {
    if (u.moments[m] != nullptr) moments[m] = load(static_cast<Moment*>(u.moments[m]) + i, count);
  }
  Floats direction = load(u.gradient + i, count) * u.sign;
  if (u.weight_decay != 0) direction += weights * u.weight_decay;
  weights = stepped(rule, weights, direction, moments);
#pragma GCC unroll 3
  for (size_t m = 0; m < kMostMoments; ++m) {
    if (u.moments[m] != nullptr) store(static_cast<Moment*>(u.moments[m]) + i, moments[m], count);
  }
  if constexpr (!HalfNumber<Moment>) store(u.master + i, weights, count);
  store(parameter, weights, count);
}

/// The arguments are copies, which tells the compiler that no store changes them.
template <HalfNumber Number, class Moment, class Rule>
TUGLINE_SIMD void update_range(HalfUpdate u, Rule rule, int64_t begin, int64_t end) {
  for (; begin + kSimdWidth <= end; begin += kSimdWidth)
    update_vector<Number, Moment>(u, rule, begin, kSimdWidth);
  if (begin < end) update_vector<Number, Moment>(u, rule, begin, end - begin);
}

inline void update(const HalfUpdate& u, int64_t begin, int64_t end) {
  visit_format(u.format, [&]<class Number>(Number) {
    auto by_rule = [&](const auto& rule) {
      u.master != nullptr ? update_range<Number, float>(u, rule, begin, end)
                          : update_range<Number, Number>(u, rule, begin, end);
    };
    std::visit(by_rule, u.rule);
  });
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
