#pragma once

#include <array>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

using Eight = float __attribute__((vector_size(8 * sizeof(float))));

/// Transposes 8 rows of 4 floats into 4 rows of 8.
TUGLINE_SIMD_INLINE void transpose_8_by_4(const float* source, int64_t stride, float* target,
                                          int64_t target_stride) {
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
  const std::array<Eight, 4> out{__builtin_shufflevector(a, c, 0, 1, 8, 9, 4, 5, 12, 13),
                                 __builtin_shufflevector(a, c, 2, 3, 10, 11, 6, 7, 14, 15),
                                 __builtin_shufflevector(b, d, 0, 1, 8, 9, 4, 5, 12, 13),
                                 __builtin_shufflevector(b, d, 2, 3, 10, 11, 6, 7, 14, 15)};
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) std::memcpy(target + i * target_stride, &out[i], sizeof(Eight));
}

/// Copies `rows` by `columns` elements of any layout into a row-major target.
TUGLINE_SIMD inline void copy_block(Matrix source, int64_t rows, int64_t columns, float* target,
                                    int64_t target_stride) {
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
    done_rows = rows / 4 * 4;
    done_columns = columns / 8 * 8;
    for (int64_t column = 0; column < done_columns; column += 8) {
      for (int64_t row = 0; row < done_rows; row += 4) {
        transpose_8_by_4(source.data + column * source.column_stride + row, source.column_stride,
                         target + row * target_stride + column, target_stride);
      }
    }
  }
  for (int64_t row = done_columns == columns ? done_rows : 0; row < rows; ++row) {
    for (int64_t column = row < done_rows ? done_columns : 0; column < columns; ++column)
      target[row * target_stride + column] = *source.from(row, column).data;
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
