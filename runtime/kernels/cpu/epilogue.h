#pragma once

#include <array>
#include <utility>

#include "runtime/kernels/cpu/elementwise.h"

/// The elementwise steps that follow a matmul, for every weight format.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

TUGLINE_SIMD_INLINE Floats silu(Floats x, Floats /*unused*/) { return gated(x, x); }

inline void apply_epilogue(const Epilogue& e, MutableMatrix result, int64_t rows, int64_t columns) {
  using enum Operation;
  // These are in the order of `Activation`, after kNone.
  static constexpr std::array kActivations{&map<evaluate<kRelu>>, &map<silu>, &map<evaluate<kGelu>>,
                                           &map<evaluate<kTanhGelu>>};
  const auto activation = static_cast<size_t>(e.activation);
  if (!e.bias && activation == 0 && !e.relu_mask && !e.factor && !e.addend) return;
  // One long row is faster than many short ones.
  if (!e.bias && result.row_stride == columns) columns *= std::exchange(rows, 1);
  for (int64_t offset = 0; rows > 0; --rows, offset += result.row_stride) {
    float* row = result.data + offset;
    if (e.bias) map<evaluate<kAdd>>(row, e.bias, row, columns);
    if (activation != 0) kActivations.at(activation - 1)(row, row, row, columns);
    if (e.relu_mask) map<evaluate<kReluGradient>>(row, e.relu_mask + offset, row, columns);
    if (e.addend) map<evaluate<kAdd>>(row, e.addend + offset, row, columns);
    if (e.factor) map<evaluate<kMultiply>>(row, e.factor + offset, row, columns);
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
