#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <span>

namespace tugline {

/// Adds up two or more arrays of `dtype`, in their order, on this thread alone. `sum` may be one of
/// them. The bits depend on nothing else: denormals are kept, whatever the thread's setting. Floats
/// of 16 bits are added in float32, and rounded once.
void sum_arrays(c10::ScalarType dtype, std::span<const std::byte* const> terms,
                std::span<std::byte> sum);

}  // namespace tugline
