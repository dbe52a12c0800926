#pragma once

#include "runtime/vector/attention.h"
#include "runtime/vector/elementwise.h"
#include "runtime/vector/multiply.h"
#include "runtime/vector/planes.h"
#include "runtime/vector/rows.h"

namespace tugline::vector::TUGLINE_LANES_NAME {

inline constexpr Kernels kKernels{kLanes,   &multiply, &attend,  &attend_backward,
                                  &apply,   &add_rows, &maximum, &exponentiate,
                                  &moments, &mix,      &pool};

}  // namespace tugline::vector::TUGLINE_LANES_NAME
