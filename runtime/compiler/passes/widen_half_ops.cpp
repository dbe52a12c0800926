#include <algorithm>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/layouts.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/size_limits.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

/// Whether the op multiplies 16-bit matrices inside, and is faster in float32 with its casts.
bool gains_from_float32(const ir::Graph& graph, const pb::Op& op) {
  const bool is_attention =
      op.type().starts_with("aten::_scaled_dot_product_flash_attention_for_cpu");
  const bool multiplies = has_trait(op, ir::kConvolution) ||
                          op.type().starts_with("aten::mkldnn_rnn_layer") ||
                          (has_trait(op, ir::kMatmul) && !has_trait(op, ir::kOwnMatmul));
  if (!(is_attention || multiplies) || !op.writes().empty()) return false;
  // Each of these ops has a factor here, and attention has its key or its query.
  const pb::Variable& factor = graph[op.arguments(1)];
  auto is_sparse = [&](int input) { return graph[input].sparse(); };
  if (!is_half(factor) || std::ranges::any_of(inputs_of(op), is_sparse)) return false;
  return !has_half_instructions(parse_dtype(factor.dtype())) ||
         (is_attention && factor.sizes(2) <= kMostKeys);
}

}  // namespace

void widen_half_ops(ir::MutableGraph& graph) {
  for (int i = 0; i < graph.size(); ++i) {
    if (!gains_from_float32(graph, graph.op(i))) continue;
    ir::Builder builder = graph.insert_before(i);
    for (pb::Value& argument : *graph.op(i).mutable_arguments()) {
      if (argument.has_variable() && is_half(graph[argument]))
        argument = cast_to(builder, argument, "float32");
    }
    pb::Op& op = builder.call({}, {}) = graph.op(i);
    graph.erase(i);
    for (pb::Value& result : *op.mutable_results()) {
      if (!result.has_variable() || !is_half(graph[result])) continue;
      const ir::Var half = result;
      result = add_like_cast(builder, half, "float32");
      pb::Op& cast = add_cast(builder, result, half);
      // Another kernel of a convolution may choose another layout, and later views rely on this.
      if (graph[half].sizes_size() == 5 && is_row_major(graph[half]))
        cast.mutable_arguments()->rbegin()->set_memory_format("contiguous_format");
    }
  }
}

}  // namespace tugline
