#pragma once

#include "runtime/kernels/cpu/kernels.h"

namespace tugline {

/// Runs a matmul of any weight format on the intra-op threads.
void parallel_matmul(const cpu::Matmul& matmul);
void parallel_matmul(const cpu::HalfMatmul& matmul);

}  // namespace tugline
