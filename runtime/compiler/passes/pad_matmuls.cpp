#include <algorithm>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/writing.h"

namespace tugline {
namespace {

// Below these, the copies and their launches cost more than the faster kernel gains.
constexpr int64_t kShortestPaddedSide = 256;
constexpr int64_t kFewestPaddedMultiplyAdds = int64_t{1} << 32;

bool gains_from_padding(const pb::Op& op, const Variables& variables) {
  const pb::Variable& left = variables[op.arguments(ProductArgument::kLeft).variable()];
  const pb::Variable& right = variables[op.arguments(ProductArgument::kRight).variable()];
  const int64_t columns =
      right.sizes(op.arguments(ProductArgument::kTransposesRight).boolean() ? 0 : 1);
  // Only the length of a row in memory matters to the kernels.
  auto is_odd = [](const pb::Variable& factor) {
    return factor.strides_size() == 2 && std::ranges::max(factor.strides()) % kMatmulAlignment != 0;
  };
  return (is_odd(left) || is_odd(right) || columns % kMatmulAlignment != 0) &&
         std::min({left.sizes(0), left.sizes(1), columns}) >= kShortestPaddedSide &&
         element_count(left) * columns >= kFewestPaddedMultiplyAdds;
}

}  // namespace

void pad_matmuls(pb::Program& program) {
  for (pb::Op& op : *program.mutable_ops()) {
    pb::Op padded = op;
    const bool is_half = make_product(padded, program.variables(), "bfloat16") ||
                         make_product(padded, program.variables(), "float16");
    if (!is_half || !gains_from_padding(padded, program.variables())) continue;
    *padded.mutable_arguments(ProductArgument::kKernel) =
        integer_value(static_cast<int>(MatmulKernel::kPadded));
    op = std::move(padded);
  }
}

}  // namespace tugline
