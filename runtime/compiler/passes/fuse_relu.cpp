#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/ir/sources.h"

namespace tugline {

void fuse_rectifiers(pb::Program& program) {
  const Sources sources(program);
  std::vector<bool> doomed(program.ops_size());
  for (int i = 0; i < program.ops_size(); ++i) {
    const pb::Op& op = program.ops(i);
    const bool is_gradient =
        op.type() == "aten::threshold_backward" && is_literal(op.arguments(2), 0);
    if (!is_gradient && op.type() != "aten::relu") continue;
    pb::Op* product = sources.sole_source(op.arguments(0), kProductOp);
    if (product == nullptr || product->role() != op.role() || !sources.is_plain(op.results(0)))
      continue;
    const pb::Value gate = is_gradient ? op.arguments(1) : pb::Value();
    // It takes the product's place, where the gate must already be what it will be.
    const int place = sources.maker(op.arguments(0));
    const bool is_gate_ready =
        !is_gradient ||
        (sources.is_plain(gate) && sources.maker(gate) < place &&
         sources.is_steady_from(place, gate) &&
         (sources.maker(gate) < 0 || program.ops(sources.maker(gate)).role() == pb::FORWARD) &&
         element_count(sources[gate]) == element_count(sources[op.arguments(0)]));
    if (!is_gate_ready) continue;
    product->set_type(kRectifiedProductOp);
    *product->add_arguments() = gate;
    *product->mutable_results() = op.results();
    doomed[i] = true;
  }
  erase_ops(*program.mutable_ops(), doomed);
}

}  // namespace tugline
