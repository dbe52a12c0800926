#pragma once

#include <algorithm>
#include <array>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

/// A product of a few rows with a transposed weight, whose rows are read in place.
namespace tugline::vector::TUGLINE_LANES_NAME {

inline constexpr int64_t kDotRows = 4;
inline constexpr int64_t kDotColumns = 3;
/// So much of each row of both factors stays in the first-level cache.
inline constexpr int64_t kDotDepth = 512;

inline bool can_multiply_by_dots(const Multiplication& p) {
  // Each result ends in a sum across lanes, which only a deep product pays for.
  return p.left.column_stride == 1 && p.right.row_stride == 1 && p.depth % kLanes == 0 &&
         p.depth >= 16 * kLanes && p.columns >= kDotColumns;
}

/// Lane i is the sum of the lanes of the i-th argument.
TUGLINE_INLINE_ON_LANES Four sums_of(Floats a, Floats b, Floats c) {
  std::array<Four, 3> parts{};
#pragma GCC unroll 4
  for (int64_t lane = 0; lane < kLanes; lane += 4) {
    const std::array<Four, 3> next{Four{a[lane], a[lane + 1], a[lane + 2], a[lane + 3]},
                                   Four{b[lane], b[lane + 1], b[lane + 2], b[lane + 3]},
                                   Four{c[lane], c[lane + 1], c[lane + 2], c[lane + 3]}};
#pragma GCC unroll 3
    for (int64_t i = 0; i < 3; ++i) parts[i] = lane == 0 ? next[i] : parts[i] + next[i];
  }
  const Four ab = __builtin_shufflevector(parts[0], parts[1], 0, 1, 4, 5) +
                  __builtin_shufflevector(parts[0], parts[1], 2, 3, 6, 7);
  const Four cc = parts[2] + __builtin_shufflevector(parts[2], parts[2], 2, 3, 0, 1);
  return __builtin_shufflevector(ab, cc, 0, 2, 4, 4) + __builtin_shufflevector(ab, cc, 1, 3, 5, 5);
}

/// Makes `kRows` rows of the columns from `column` on, which may be fewer than a tile's.
template <int64_t kRows>
TUGLINE_ON_LANES void add_dots(const Multiplication& p, int64_t row, int64_t column, int64_t done,
                               int64_t depth) {
  // The last tile overlaps the one before it.
  const int64_t first = std::min(column, p.columns - kDotColumns);
  const Matrix left = p.left.from(row, done);
  const Matrix right = p.right.from(done, first).transposed();
  // Each block of rows fetches a row of the next tile but one.
  const float* ahead = right.row(2 * kDotColumns + row / kDotRows * 2 % (kDotColumns + 1));
  std::array<Floats, kRows * kDotColumns> sums;
#pragma GCC unroll 12
  for (Floats& sum : sums) sum = Floats{};
  for (int64_t k = 0; k < depth; k += kLanes) {
    __builtin_prefetch(ahead + k);
    __builtin_prefetch(ahead + right.row_stride + k);
    const std::array<Floats, kDotColumns> weights{load(right.row(0) + k), load(right.row(1) + k),
                                                  load(right.row(2) + k)};
#pragma GCC unroll 4
    for (int64_t i = 0; i < kRows; ++i) {
      const Floats x = load_once(left.row(i) + k);
#pragma GCC unroll 3
      for (int64_t j = 0; j < kDotColumns; ++j) sums[i * kDotColumns + j] += x * weights[j];
    }
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < kRows; ++i) {
    const Four dots = sums_of(sums[3 * i], sums[3 * i + 1], sums[3 * i + 2]);
    float* result = p.result.row(row + i) + first;
#pragma GCC unroll 3
    for (int64_t j = 0; j < kDotColumns; ++j) {
      if (first + j >= column) result[j] += dots[j];
    }
  }
}

inline void multiply_by_dots(const Multiplication& p) {
  static constexpr std::array kByRows{&add_dots<1>, &add_dots<2>, &add_dots<3>, &add_dots<4>};
  for (int64_t row = 0; row < p.rows; ++row) {
    if (p.bias != nullptr) {
      std::copy_n(p.bias, p.columns, p.result.row(row));
    } else if (!p.adds) {
      std::fill_n(p.result.row(row), p.columns, 0.F);
    }
  }
  for (int64_t done = 0; done < p.depth; done += kDotDepth) {
    const int64_t depth = std::min(kDotDepth, p.depth - done);
    for (int64_t column = 0; column < p.columns; column += kDotColumns) {
      for (int64_t row = 0; row < p.rows; row += kDotRows)
        kByRows[std::min(kDotRows, p.rows - row) - 1](p, row, column, done, depth);
    }
  }
}

}  // namespace tugline::vector::TUGLINE_LANES_NAME
