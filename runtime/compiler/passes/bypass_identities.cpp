#include "runtime/compiler/passes/passes.h"

namespace tugline {

void bypass_identities(ir::MutableGraph& graph) {
  auto is_number = [&](const pb::Value& value) {
    return graph.is_float(value) && graph[value].sizes().empty() && !graph.is_written(value);
  };
  graph.forward_values([&](int /*index*/, const pb::Op& op) {
    if (op.role() != pb::BACKWARD || op.results_size() != 1) return;
    const pb::Value& result = op.results(0);
    if (op.type() == "aten::t") {
      const pb::Op* first = graph.produced_by(op.arguments(0), "aten::t");
      if (first != nullptr && graph.is_float(result) && !graph.is_written(result))
        graph.replace_uses(result, first->arguments(0));
    } else if (op.type() == "aten::mul.Tensor" &&
               graph.produced_by(op.arguments(0), "aten::ones_like") != nullptr &&
               is_number(op.arguments(0)) && is_number(op.arguments(1)) && is_number(result)) {
      graph.replace_uses(result, op.arguments(1));
    }
  });
}

}  // namespace tugline
