#pragma once

#include "runtime/kernels/cpu/attention.h"
#include "runtime/kernels/cpu/elementwise.h"
#include "runtime/kernels/cpu/multiply.h"
#include "runtime/kernels/cpu/planes.h"
#include "runtime/kernels/cpu/rows.h"

namespace tugline::vector::TUGLINE_LANES_NAME {

inline constexpr Kernels kKernels{kLanes,   &multiply, &attend,  &attend_backward,
                                  &apply,   &add_rows, &maximum, &exponentiate,
                                  &moments, &mix,      &pool};

}  // namespace tugline::vector::TUGLINE_LANES_NAME
