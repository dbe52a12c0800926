#pragma once

#include <span>

#include "runtime/kernels/cpu/kernels.h"

namespace tugline {

/// Runs a matmul of any weight format on the intra-op threads.
void parallel_matmul(const cpu::Matmul& matmul);
void parallel_matmul(const cpu::HalfMatmul& matmul);
/// Runs two matmuls of equal sizes and formats. The second's epilogue may read the first's result.
void parallel_matmul(const cpu::Matmul& first, const cpu::Matmul& second);
/// Runs independent matmuls of any sizes.
void parallel_matmuls(std::span<const cpu::Matmul> matmuls);

}  // namespace tugline
