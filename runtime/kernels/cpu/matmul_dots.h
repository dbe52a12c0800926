#pragma once

#include <algorithm>
#include <array>

#include "runtime/kernels/cpu/copy_block.h"

/// A matmul of a few rows with a transposed weight, as dot products that read both in place.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline constexpr int64_t kDotRows = 4;
inline constexpr int64_t kDotColumns = 3;
/// This much of each row of both operands stays in the L1 cache.
inline constexpr int64_t kDotDepth = 512;
/// Up to this many rows, a strided weight is not worth copying into panels.
inline constexpr int64_t kFewRows = 12;

template <class Number>
bool suits_dots(const Matmul& m, MatrixOf<Number> left, MatrixOf<Number> weight) {
  // Each element ends in a horizontal sum, which pays only in a deep matmul.
  return left.column_stride == 1 && weight.row_stride == 1 && m.depth % kSimdWidth == 0 &&
         m.depth >= 16 * kSimdWidth && m.columns >= kDotColumns;
}

/// Element i of the result is the horizontal sum of argument i.
TUGLINE_SIMD_INLINE Four sums_of(Floats a, Floats b, Floats c) {
  std::array<Four, 3> parts{};
#pragma GCC unroll 4
  for (int64_t lane = 0; lane < kSimdWidth; lane += 4) {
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

/// Adds one depth block to the tile at (`row`, `column`), clipped to the result's last column.
template <int64_t kRows, class Number>
TUGLINE_SIMD void add_dots(const Matmul& m, const Matrix& block,
                           const MatrixOf<const Number>& weight, int64_t row, int64_t column,
                           int64_t depth) {
  // The last tile overlaps the one before it.
  const int64_t first = std::min(column, m.columns - kDotColumns);
  const Matrix left = block.from(row, 0);
  const auto right = weight.from(0, first).transposed();
  // Each block of rows prefetches two weight rows of the tile after the next.
  const Number* ahead = right.row(2 * kDotColumns + row / kDotRows * 2 % (kDotColumns + 1));
  std::array<Floats, kRows * kDotColumns> sums;
#pragma GCC unroll 12
  for (Floats& sum : sums) sum = Floats{};
  for (int64_t k = 0; k < depth; k += kSimdWidth) {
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
    float* result = m.result.row(row + i) + first;
#pragma GCC unroll 3
    for (int64_t j = 0; j < kDotColumns; ++j) {
      if (first + j >= column) result[j] += dots[j];
    }
  }
}

/// Of the epilogue, it applies only the accumulation and the bias.
template <class Number>
void matmul_by_dots(const Matmul& m, MatrixOf<const Number> left, MatrixOf<const Number> weight) {
  static constexpr std::array kByRows{&add_dots<1, Number>, &add_dots<2, Number>,
                                      &add_dots<3, Number>, &add_dots<4, Number>};
  alignas(64) std::array<float, HalfNumber<Number> ? kFewRows * kDotDepth : 0>
      widened;  // NOLINT(*-member-init)
  for (int64_t row = 0; row < m.rows; ++row) {
    if (m.epilogue.bias != nullptr) {
      std::copy_n(m.epilogue.bias, m.columns, m.result.row(row));
    } else if (!m.epilogue.accumulates) {
      std::fill_n(m.result.row(row), m.columns, 0.F);
    }
  }
  for (int64_t done = 0; done < m.depth; done += kDotDepth) {
    const int64_t depth = std::min(kDotDepth, m.depth - done);
    Matrix block{widened.data(), depth, 1};
    if constexpr (HalfNumber<Number>) {
      copy_block(left.from(0, done), m.rows, depth, widened.data(), depth);
    } else {
      block = left.from(0, done);
    }
    for (int64_t column = 0; column < m.columns; column += kDotColumns) {
      for (int64_t row = 0; row < m.rows; row += kDotRows)
        kByRows[std::min(kDotRows, m.rows - row) - 1](m, block, weight.from(done, 0), row, column,
                                                      depth);
    }
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
