#pragma once

#include <cmath>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

/// The steps between a transformer's matmuls, for one row.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

TUGLINE_SIMD inline void rms_normalize(const float* x, const float* weight, float epsilon,
                                       float* result, int64_t count) {
  const int64_t whole = count / kSimdWidth * kSimdWidth;
  const Floats rest = load(x + whole, count - whole);
  Floats squares = rest * rest;
  for (int64_t i = 0; i < whole; i += kSimdWidth) squares += load(x + i) * load(x + i);
  const float factor = 1 / std::sqrt(sum_of(squares) / static_cast<float>(count) + epsilon);
  for (int64_t i = 0; i < whole; i += kSimdWidth) {
    const Floats normal = load(x + i) * factor;
    store(result + i, weight != nullptr ? normal * load(weight + i) : normal);
  }
  for (int64_t i = whole; i < count; ++i)
    result[i] = weight != nullptr ? x[i] * factor * weight[i] : x[i] * factor;
}

TUGLINE_SIMD_INLINE void rotate_lanes(const float* x, const float* cos, const float* sin,
                                      float* result, int64_t half, int64_t lanes) {
  const Floats low = load(x, lanes);
  const Floats high = load(x + half, lanes);
  store(result, low * load(cos, lanes) - high * load(sin, lanes), lanes);
  store(result + half, high * load(cos + half, lanes) + low * load(sin + half, lanes), lanes);
}

TUGLINE_SIMD inline void rotate_halves(const float* x, const float* cos, const float* sin,
                                       float* result, int64_t half) {
  int64_t i = 0;
  for (; i + kSimdWidth <= half; i += kSimdWidth)
    rotate_lanes(x + i, cos + i, sin + i, result + i, half, kSimdWidth);
  if (i < half) rotate_lanes(x + i, cos + i, sin + i, result + i, half, half - i);
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
