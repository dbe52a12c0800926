#pragma once

#include "runtime/kernels/cpu/attention.h"
#include "runtime/kernels/cpu/elementwise.h"
#include "runtime/kernels/cpu/matmul.h"
#include "runtime/kernels/cpu/planes.h"
#include "runtime/kernels/cpu/rows.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline constexpr Kernels kKernels{
    kSimdWidth, kPanelWidth, &matmul,       &apply_epilogue, &attend, &attend_backward, &apply,
    &add_rows,  &maximum,    &exponentiate, &moments,        &affine, &max_pool};

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
