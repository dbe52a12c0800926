#include "runtime/compiler/passes/own_ops.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {

void fold_transposes(ir::MutableGraph& graph) {
  for (pb::Op& op : graph.ops()) {
    if (!to_own_matmul(op, graph) && !to_own_half_matmul(op, graph)) continue;
    for (const int side : {0, 1}) {
      pb::Value& factor = *op.mutable_arguments(ir::MatmulArgument::kLeft + side);
      pb::Value& flag = *op.mutable_arguments(ir::MatmulArgument::kTransposesLeft + side);
      while (const pb::Op* t = graph.produced_by(factor, "aten::t")) {
        if (graph.is_reshaped(factor)) break;
        factor = t->arguments(0);
        flag.set_boolean(!flag.boolean());
      }
    }
  }
}

}  // namespace tugline
