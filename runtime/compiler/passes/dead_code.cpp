#include <algorithm>
#include <vector>

#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

/// Visit ops from last to first. A live op marks its inputs, and loses the dead ops of its blocks.
bool mark_if_live(pb::Op& op, std::vector<bool>& is_needed) {
  const std::vector<int> outputs = outputs_of(op);
  // An op without results is there to check something.
  if (op.writes().empty() && !outputs.empty() &&
      std::ranges::none_of(outputs, [&](int output) -> bool { return is_needed[output]; })) {
    return false;
  }
  for (pb::Block& block : *op.mutable_blocks()) {
    for (const int output : outputs) is_needed[output] = true;
    std::vector<bool> is_dead(block.ops_size());
    for (int i = block.ops_size() - 1; i >= 0; --i)
      is_dead[i] = !mark_if_live(*block.mutable_ops(i), is_needed);
    erase_ops(*block.mutable_ops(), is_dead);
  }
  for_each_variable(op.arguments(), [&](int input) { is_needed[input] = true; });
  return true;
}

}  // namespace

void eliminate_dead_code(ir::MutableGraph& graph) {
  graph.forward_values([&](int index, const pb::Op& op) {
    // A later in-place op may reshape one of two handles on the same memory, so they must stay two.
    if (op.type() == "aten::detach" && graph.is_unchanged_from(index, op.arguments(0)))
      graph.replace_uses(op.results(0), op.arguments(0));
  });
  std::vector<bool> is_needed(graph.variables().size());
  for (int& fetch : graph.fetches()) is_needed[fetch = graph.replacement(fetch)] = true;
  for (int i = graph.size() - 1; i >= 0; --i) {
    if (!mark_if_live(graph.op(i), is_needed)) graph.erase(i);
  }
}

}  // namespace tugline
