#pragma once

#include "runtime/kernels/cpu/halves.h"
#include "runtime/kernels/cpu/strided_format.h"

/// The strided format with 16-bit factors. They become float32 as they are copied or loaded, so the
/// blocks and the micro-kernels are those of float32, and each sum is rounded once.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

template <HalfNumber Number>
MatrixOf<const Number> matrix_of(HalfMatrix matrix) {
  return {reinterpret_cast<const Number*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

template <HalfNumber Number>
TUGLINE_SIMD_INLINE void round_sums(const float* sums, bool has_relu, const Number* relu_mask,
                                    Number* result, int64_t count) {
  Floats x = load(sums, count);
  if (has_relu) x = at_least(x, 0);
  if (relu_mask != nullptr) x = load(relu_mask, count) <= 0.F ? 0.F : x;
  store(result, x, count);
}

template <HalfNumber Number>
TUGLINE_SIMD void round_result(const HalfMatmul& h, MutableMatrix sums) {
  for (int64_t row = 0; row < h.rows; ++row) {
    const float* sum = sums.row(row);
    auto* result = reinterpret_cast<Number*>(h.result.row(row));
    const auto* mask =
        reinterpret_cast<const Number*>(offset_by(h.relu_mask, row * h.result.row_stride));
    const int64_t whole = h.columns / kSimdWidth * kSimdWidth;
    const bool has_relu = h.has_relu;
    for (int64_t i = 0; i < whole; i += kSimdWidth)
      round_sums(sum + i, has_relu, offset_by(mask, i), result + i, kSimdWidth);
    if (whole < h.columns)
      round_sums(sum + whole, has_relu, offset_by(mask, whole), result + whole, h.columns - whole);
  }
}

template <HalfNumber Number>
void multiply_halves(const HalfMatmul& h) {
  auto multiply_into = [](const HalfMatmul& part, MutableMatrix sums, const Epilogue& epilogue) {
    multiply_strided({part.rows, part.depth, part.columns, {}, {}, sums, epilogue},
                     matrix_of<Number>(part.left), matrix_of<Number>(part.right));
  };
  if (h.sum.data != nullptr) return multiply_into(h, h.sum, {.accumulates = true});
  const int64_t height = even_part(h.rows, kMaxRows, kTileRows);
  const int64_t width = even_part(h.columns, kMaxUnroundedColumns, kNarrowColumns);
  const MutableMatrix sums{Scratch::of_this_thread().sums.data(), width + kCacheLineFloats, 1};
  for (int64_t row = 0; row < h.rows; row += height) {
    for (int64_t column = 0; column < h.columns; column += width) {
      const HalfMatmul part = h.part(row, height, column, width);
      multiply_into(part, sums, {.bias = part.bias});
      round_result<Number>(part, sums);
    }
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
