#include <algorithm>

#include "runtime/compiler/passes/layouts.h"
#include "runtime/compiler/passes/own_ops.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

// Below these, the copies and their launches cost more than the faster kernel gains.
constexpr int64_t kShortestPaddedSide = 256;
constexpr int64_t kFewestPaddedMultiplyAdds = int64_t{1} << 32;

bool gains_from_padding(const pb::Op& op, const ir::Graph& graph) {
  const pb::Variable& left = graph[op.arguments(ir::MatmulArgument::kLeft)];
  const pb::Variable& right = graph[op.arguments(ir::MatmulArgument::kRight)];
  const int64_t columns =
      right.sizes(op.arguments(ir::MatmulArgument::kTransposesRight).boolean() ? 0 : 1);
  // Only the length of a row in memory matters to the kernels.
  auto is_odd = [](const pb::Variable& factor) {
    const std::vector<int64_t> strides = example_strides(factor);
    return strides.size() == 2 && std::ranges::max(strides) % kMatmulAlignment != 0;
  };
  return (is_odd(left) || is_odd(right) || columns % kMatmulAlignment != 0) &&
         std::min({left.sizes(0), left.sizes(1), columns}) >= kShortestPaddedSide &&
         element_count(left) * columns >= kFewestPaddedMultiplyAdds;
}

}  // namespace

void pad_matmuls(ir::MutableGraph& graph) {
  for (pb::Op& op : graph.ops()) {
    if (!has_trait(op, ir::kMatmul)) continue;
    pb::Op padded = op;
    if (!to_own_half_matmul(padded, graph) || !gains_from_padding(padded, graph)) continue;
    *padded.mutable_arguments(ir::MatmulArgument::kKernel) =
        integer_value(static_cast<int>(MatmulKernel::kPadded));
    op = std::move(padded);
  }
}

}  // namespace tugline
