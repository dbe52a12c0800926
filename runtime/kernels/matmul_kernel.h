#pragma once

#include <cstdint>
#include <string>

namespace tugline {

/// Which library runs a matmul. `kBlas` and `kPadded` serve any device and dtype, and the others a
/// CPU: `kOnednn` for float32, and `kOwn` for 16-bit factors too.
enum class MatmulKernel : uint8_t { kBlas, kOnednn, kOwn, kPadded };

/// A GPU's fast 16-bit kernels need sizes that are multiples of this.
inline constexpr int64_t kMatmulAlignment = 8;

}  // namespace tugline
