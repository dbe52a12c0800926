#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <span>

namespace tugline {

/// Adds two or more arrays of `dtype`, in order, on this thread alone. `sum` may alias one of them.
/// The result is reproducible: denormals are kept, whatever the thread's flush-to-zero setting.
/// 16-bit floats are added in float32, and rounded once.
void sum_arrays(c10::ScalarType dtype, std::span<const std::byte* const> terms,
                std::span<std::byte> sum);

}  // namespace tugline
