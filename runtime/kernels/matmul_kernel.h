#pragma once

#include <cstdint>
#include <string>

namespace tugline {

/// Which library runs a matmul. `kBlas` and `kPadded` serve any device and dtype, and the others
/// float32 on a CPU.
enum class MatmulKernel : uint8_t { kBlas, kOnednn, kOwn, kPadded };

/// A GPU's fast 16-bit kernels need sizes that are multiples of this.
inline constexpr int64_t kMatmulAlignment = 8;

}  // namespace tugline
