#pragma once

#include <algorithm>
#include <limits>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

/// Sums, and the parts of a softmax.
namespace tugline::vector::TUGLINE_LANES_NAME {

inline constexpr float kLowest = -std::numeric_limits<float>::infinity();

TUGLINE_ON_LANES inline void add_rows(Matrix matrix, int64_t rows, int64_t columns, float* sums) {
  // Partial sums keep the error of a long sum down, and few rows at a time are fetched well.
  constexpr int64_t kRowsAtOnce = 16;
  for (int64_t top = 0; top < rows; top += kRowsAtOnce) {
    const int64_t bottom = std::min(top + kRowsAtOnce, rows);
    int64_t column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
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

TUGLINE_ON_LANES inline float maximum(const float* x, int64_t count) {
  Floats most = Floats{} + kLowest;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats next = load(x + i);
    most = next > most ? next : most;
  }
  float result = kLowest;
  for (; i < count; ++i) result = std::max(result, x[i]);
  for (int64_t lane = 0; lane < kLanes; ++lane) result = std::max<float>(result, +most[lane]);
  return result;
}

/// What would be denormal, and so slow in a product, becomes 0.
TUGLINE_INLINE_ON_LANES Floats exp_or_zero(Floats x) {
  return x < -80.F ? 0.F : exp(at_most(at_least(x, -80), 88));
}

TUGLINE_ON_LANES inline float exponentiate(const float* x, int64_t count, float shift, float factor,
                                           float* result) {
  constexpr int64_t kPerPartialSum = 64 * kLanes;
  double total = 0;
  int64_t i = 0;
  while (i + kLanes <= count) {
    Floats sum{};
    for (const int64_t end = std::min(count, i + kPerPartialSum); i + kLanes <= end; i += kLanes) {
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

}  // namespace tugline::vector::TUGLINE_LANES_NAME
