#include "runtime/compiler/passes/own_ops.h"

namespace tugline {

bool to_own_matmul(pb::Op& op, const ir::Graph& graph, std::string_view dtype) {
  const bool is_ours = has_trait(op, ir::kOwnMatmul);
  const bool has_bias = op.type() == "aten::addmm";
  if (!is_ours && !has_bias && op.type() != "aten::mm") return false;
  const int first = ir::first_factor(op);
  const pb::Value left = op.arguments(first);
  const pb::Value right = op.arguments(first + 1);
  for (const pb::Value& factor : {left, right}) {
    if (graph[factor].dtype() != dtype || graph[factor].sparse()) return false;
  }
  if (is_ours) return true;
  if (has_bias) {
    const auto& sizes = graph[op.arguments(0)].sizes();
    const bool is_a_row = sizes.size() == 1 && sizes[0] == graph[right].sizes(1);
    if (!is_a_row || !is_literal(op.arguments(3), 1) || !is_literal(op.arguments(4), 1))
      return false;
  }
  const pb::Value no = boolean_value(false);
  ir::Builder::replace(
      op, ir::kMatmulOp,
      {has_bias ? op.arguments(0) : pb::Value(), left, right, no, no, integer_value(0)});
  return true;
}

pb::Value window_value(std::initializer_list<pb::Value> lists) {
  pb::Value window;
  for (const pb::Value& list : lists) {
    const auto& numbers = list.list().items();
    *window.mutable_list()->add_items() = *numbers.begin();
    *window.mutable_list()->add_items() = *numbers.rbegin();
  }
  return window;
}

}  // namespace tugline
