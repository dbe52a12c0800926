#include <unordered_map>

#include "runtime/compiler/passes/passes.h"

namespace tugline {

void eliminate_common_subexpressions(ir::MutableGraph& graph) {
  std::unordered_map<std::string, std::vector<int>> first_results;
  graph.forward_values([&](int index, const pb::Op& op) {
    if (!graph.is_pure(op)) return;
    const std::vector<int> outputs = outputs_of(op);
    const auto [first, is_new] = first_results.emplace(graph.fingerprint(op), outputs);
    if (is_new) return;
    for (size_t i = 0; i < outputs.size(); ++i) graph.replace_uses(outputs[i], first->second.at(i));
    graph.erase(index);
  });
}

}  // namespace tugline
