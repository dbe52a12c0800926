#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/layouts.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {

void fuse_relu(ir::MutableGraph& graph) {
  for (int i = 0; i < graph.size(); ++i) {
    const pb::Op& op = graph.op(i);
    const bool is_gradient =
        op.type() == "aten::threshold_backward" && is_literal(op.arguments(2), 0);
    if (!is_gradient && op.type() != "aten::relu") continue;
    pb::Op* matmul = graph.solely_produced_by(op.arguments(0), ir::kMatmulOp);
    if (matmul == nullptr || matmul->role() != op.role() ||
        !is_row_major_float_or_half(graph, op.results(0))) {
      continue;
    }
    const pb::Value gate = is_gradient ? op.arguments(1) : pb::Value();
    // The fused op runs in the matmul's place, so the gate must have its final value by then.
    const int place = graph.producer(op.arguments(0));
    const int gate_producer = graph.producer(gate);
    const bool is_gate_ready =
        !is_gradient || (is_row_major_float_or_half(graph, gate) &&
                         graph[gate].dtype() == graph[op.arguments(0)].dtype() &&
                         gate_producer < place && graph.is_unchanged_from(place, gate) &&
                         (gate_producer < 0 || graph.op(gate_producer).role() == pb::FORWARD) &&
                         have_equal_sizes(graph[gate], graph[op.arguments(0)]));
    if (!is_gate_ready) continue;
    matmul->set_type(ir::kMatmulReluOp);
    *matmul->add_arguments() = gate;
    *matmul->mutable_results() = op.results();
    graph.erase(i);
  }
}

}  // namespace tugline
