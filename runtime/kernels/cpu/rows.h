#pragma once

#include <algorithm>
#include <limits>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

/// Row sums, and the steps of a softmax.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

TUGLINE_SIMD inline void add_rows(Matrix matrix, int64_t rows, int64_t columns, float* sums) {
  // Partial sums limit the rounding error, and the hardware prefetches a few rows at a time well.
  constexpr int64_t kRowsAtOnce = 16;
  for (int64_t top = 0; top < rows; top += kRowsAtOnce) {
    const int64_t bottom = std::min(top + kRowsAtOnce, rows);
    int64_t column = 0;
    for (; column + kSimdWidth <= columns; column += kSimdWidth) {
      Floats sum{};
      for (int64_t row = top; row < bottom; ++row) sum += load(matrix.row(row) + column);
      store(sums + column, load(sums + column) + sum);
    }
    for (; column < columns; ++column) {
      float sum = 0;
      for (int64_t row = top; row < bottom; ++row) sum += matrix.row(row)[column];
      sums[column] += sum;
    }
  }
}

TUGLINE_SIMD inline float maximum(const float* x, int64_t count) {
  Floats largest = Floats{} + kMinusInfinity;
  int64_t i = 0;
  for (; i + kSimdWidth <= count; i += kSimdWidth) {
    const Floats next = load(x + i);
    largest = next > largest ? next : largest;
  }
  float result = kMinusInfinity;
  for (; i < count; ++i) result = std::max(result, x[i]);
  for (int64_t lane = 0; lane < kSimdWidth; ++lane)
    result = std::max<float>(result, +largest[lane]);
  return result;
}

/// Flushes results near the denormal range to 0, because denormals slow down a matmul.
TUGLINE_SIMD_INLINE Floats exp_or_zero(Floats x) {
  return x < -80.F ? 0.F : exp(at_most(at_least(x, -80), 88));
}

TUGLINE_SIMD inline float exponentiate(const float* x, int64_t count, float shift, float factor,
                                       float* result) {
  constexpr int64_t kPerPartialSum = 64 * kSimdWidth;
  double total = 0;
  int64_t i = 0;
  while (i + kSimdWidth <= count) {
    Floats sum{};
    for (const int64_t end = std::min(count, i + kPerPartialSum); i + kSimdWidth <= end;
         i += kSimdWidth) {
      const Floats powers = exp_or_zero(load(x + i) - shift);
      sum += powers;
      if (result != nullptr) store(result + i, powers * factor);
    }
    total += sum_of(sum);
  }
  if (i < count) {
    const Floats powers = exp_or_zero(load(x + i, count - i) - shift);
    for (int64_t lane = 0; lane < count - i; ++lane) total += powers[lane];
    if (result != nullptr) store(result + i, powers * factor, count - i);
  }
  return static_cast<float>(total);
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
