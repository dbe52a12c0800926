#pragma once

#include <cstdint>

namespace tugline {

/// `left @ right + bias`. Its arguments are those of `product` in matmul.h.
inline constexpr const char* kProductOp = "tugline::product";
/// `sum += left @ right`, with the same arguments but for the sum in place of the bias.
inline constexpr const char* kAddProductOp = "tugline::add_product_";

struct ProductArgument {
  enum : uint8_t { kAddend, kLeft, kRight, kTransposesLeft, kTransposesRight, kKernel };
};

/// What multiplies float32 matrices on a CPU.
enum class MatmulKernel : uint8_t { kBlas, kOnednn, kOwn };

}  // namespace tugline
