#pragma once

#include <cstdint>
#include <string>

namespace tugline {

/// `left @ right + bias`. Its arguments are those of `strided_matmul` in matmul.h.
inline constexpr const char* kProductOp = "tugline::product";
/// `sum += left @ right`, with the same arguments but for the sum in place of the bias.
inline constexpr const char* kAddProductOp = "tugline::add_product_";

/// A matmul and ReLU or its gradient. Its last argument is the gradient's mask.
inline constexpr const char* kRectifiedProductOp = "tugline::rectified_product";

inline bool is_our_product(const std::string& op_type) {
  return op_type == kProductOp || op_type == kAddProductOp || op_type == kRectifiedProductOp;
}

struct ProductArgument {
  enum : uint8_t { kAddend, kLeft, kRight, kTransposesLeft, kTransposesRight, kKernel };
};

/// Which library runs a matmul. `kBlas` and `kPadded` serve any device and dtype, and the others
/// float32 on a CPU.
enum class MatmulKernel : uint8_t { kBlas, kOnednn, kOwn, kPadded };

/// A GPU's fast 16-bit kernels need sizes that are multiples of this.
inline constexpr int64_t kMatmulAlignment = 8;

}  // namespace tugline
