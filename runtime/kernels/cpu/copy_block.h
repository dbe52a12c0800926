#pragma once

#include <array>

#include "runtime/kernels/cpu/halves.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

using Eight = float __attribute__((vector_size(8 * sizeof(float))));

/// Transposes 8 rows of 16 bytes into 4 rows of 8 words.
template <class Number>
TUGLINE_SIMD_INLINE std::array<Eight, 4> transpose_8_by_4(const Number* source, int64_t stride) {
  std::array<Eight, 4> in{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    Four low;
    Four high;
    std::memcpy(&low, source + i * stride, sizeof low);
    std::memcpy(&high, source + (i + 4) * stride, sizeof high);
    in[i] = __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
  }
  const Eight a = __builtin_shufflevector(in[0], in[1], 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight b = __builtin_shufflevector(in[0], in[1], 2, 10, 3, 11, 6, 14, 7, 15);
  const Eight c = __builtin_shufflevector(in[2], in[3], 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight d = __builtin_shufflevector(in[2], in[3], 2, 10, 3, 11, 6, 14, 7, 15);
  return {__builtin_shufflevector(a, c, 0, 1, 8, 9, 4, 5, 12, 13),
          __builtin_shufflevector(a, c, 2, 3, 10, 11, 6, 7, 14, 15),
          __builtin_shufflevector(b, d, 0, 1, 8, 9, 4, 5, 12, 13),
          __builtin_shufflevector(b, d, 2, 3, 10, 11, 6, 7, 14, 15)};
}

// These return the numbers in 8 words: the first of each word, and then the second.

TUGLINE_SIMD_INLINE std::array<Eight, 1> numbers_in(Eight words, float /*format*/) {
  return {words};
}

TUGLINE_SIMD_INLINE std::array<Eight, 2> numbers_in(Eight words, Bfloat16 /*format*/) {
  using Words = uint32_t __attribute__((vector_size(sizeof(Eight))));
  return {Eight(Words(words) << 16), Eight(Words(words) & 0xffff0000U)};
}

TUGLINE_SIMD_INLINE std::array<Eight, 2> numbers_in(Eight words, Float16 format) {
  using Sixteen = uint16_t __attribute__((vector_size(sizeof(Eight))));
  const Sixteen sorted = __builtin_shufflevector(Sixteen(words), Sixteen(words), 0, 2, 4, 6, 8, 10,
                                                 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  std::array<Floats, 16 / kSimdWidth> wide{};
#pragma GCC unroll 4
  for (size_t i = 0; i < wide.size(); ++i)
    wide[i] = load(reinterpret_cast<const decltype(format)*>(&sorted) + i * kSimdWidth);
  return __builtin_bit_cast(std::array<Eight, 2>, wide);
}

/// Copies 8 columns of a column-major matrix, and as many rows as fill 16 bytes.
template <class Number>
TUGLINE_SIMD_INLINE void copy_columns(const Number* source, int64_t stride, float* target,
                                      int64_t target_stride) {
#pragma GCC unroll 4
  for (const Eight& words : transpose_8_by_4(source, stride)) {
#pragma GCC unroll 2
    for (const Eight& row : numbers_in(words, Number{})) {
      std::memcpy(target, &row, sizeof row);
      target += target_stride;
    }
  }
}

/// Copies `rows` by `columns` elements of any layout into a row-major target.
template <class Number>
TUGLINE_SIMD void copy_block(MatrixOf<const Number> source, int64_t rows, int64_t columns,
                             float* target, int64_t target_stride) {
  int64_t done_rows = 0;
  int64_t done_columns = 0;
  if (source.column_stride == 1) {
    done_rows = rows;
    done_columns = columns / kSimdWidth * kSimdWidth;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < done_columns; column += kSimdWidth)
        store(target + row * target_stride + column,
              load(source.data + row * source.row_stride + column));
    }
  } else if (source.row_stride == 1) {
    constexpr int64_t kStep = sizeof(Four) / sizeof(Number);
    done_rows = rows / kStep * kStep;
    done_columns = columns / 8 * 8;
    for (int64_t column = 0; column < done_columns; column += 8) {
      for (int64_t row = 0; row < done_rows; row += kStep) {
        copy_columns(source.data + column * source.column_stride + row, source.column_stride,
                     target + row * target_stride + column, target_stride);
      }
    }
  }
  for (int64_t row = done_columns == columns ? done_rows : 0; row < rows; ++row) {
    for (int64_t column = row < done_rows ? done_columns : 0; column < columns; ++column)
      target[row * target_stride + column] = load(source.from(row, column).data, 1)[0];
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
