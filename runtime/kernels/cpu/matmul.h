#pragma once

#include <variant>

#include "runtime/kernels/cpu/epilogue.h"
#include "runtime/kernels/cpu/packed_format.h"
#include "runtime/kernels/cpu/strided_format.h"

/// The one matmul. Each weight format has a header with a reader for the micro-kernels, and an
/// overload of `multiply` that cuts the operands into blocks, which fixes the order of summation.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline void matmul(const Matmul& m) {
  const bool has_added_bias =
      std::visit([&](const auto& weight) { return multiply(m, weight); }, m.right);
  Epilogue rest = m.epilogue;
  if (has_added_bias) rest.bias = nullptr;
  apply_epilogue(rest, m.result, m.rows, m.columns);
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
