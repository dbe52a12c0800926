#pragma once

#include <variant>

#include "runtime/kernels/cpu/half_format.h"
#include "runtime/kernels/cpu/packed_format.h"
#include "runtime/kernels/cpu/strided_format.h"

/// The one matmul. Each weight format has a header with a reader for the micro-kernels, and an
/// overload of `multiply` that cuts the operands into blocks, which fixes the order of summation.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline void matmul(const Matmul& m) {
  std::visit([&](const auto& weight) { multiply(m, weight); }, m.right);
}

inline void half_matmul(const HalfMatmul& m) {
  visit_format(m.format, [&]<class Number>(Number) { multiply_halves<Number>(m); });
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
