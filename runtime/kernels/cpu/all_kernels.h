#pragma once

#include "runtime/kernels/cpu/attention.h"
#include "runtime/kernels/cpu/elementwise.h"
#include "runtime/kernels/cpu/matmul.h"
#include "runtime/kernels/cpu/paged_attention.h"
#include "runtime/kernels/cpu/planes.h"
#include "runtime/kernels/cpu/rows.h"
#include "runtime/kernels/cpu/transformer.h"
#include "runtime/kernels/cpu/updates.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

inline constexpr Kernels kKernels{
    kSimdWidth,       kPanelWidth,    &matmul,       &apply_epilogue, &read_column,  &attend,
    &attend_backward, &apply,         &add_rows,     &maximum,        &exponentiate, &moments,
    &affine,          &max_pool,      &half_matmul,  &widen_all,      &narrow_all,   &update,
    &attend_paged,    &rms_normalize, &rotate_halves};

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
