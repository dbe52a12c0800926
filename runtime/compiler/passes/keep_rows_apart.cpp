#include <algorithm>

#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

bool depends_on_other_rows(const ir::Graph& graph, const pb::Op& op) {
  if (!op.writes().empty() || op.results_size() != 1 || op.arguments().empty()) return false;
  // BLAS chooses its kernel, and so its order of summation, by the number of rows.
  if (op.type() == "aten::mm" || op.type() == "aten::addmm") return true;
  const ir::Var first = op.arguments(0);
  if (op.type() == "aten::_grouped_mm")
    return graph[first].sizes_size() == 2 && graph[op.arguments(1)].sizes_size() == 3;
  const bool is_small_power = op.type() == "aten::pow.Tensor_Scalar" &&
                              (is_literal(op.arguments(1), 2) || is_literal(op.arguments(1), 3));
  return has_trait(op, ir::kHasScalarTail) && !is_small_power && first >= 0 &&
         graph[first].sizes_size() > 1 && inputs_of(op).size() == 1;
}

}  // namespace

void keep_rows_apart(ir::MutableGraph& graph) {
  for (pb::Op& op : graph.ops()) op.set_by_rows(depends_on_other_rows(graph, op));
}

}  // namespace tugline
