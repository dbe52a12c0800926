#include <algorithm>
#include <map>

#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

using Merged = ir::PackedMatmulArgument;

/// Whether the op has only a bias and new sizes for an epilogue, and could run at `first`.
bool can_join(const ir::Graph& graph, const pb::Op& op, int first) {
  return !op.arguments(Merged::kAddend).has_variable() &&
         !op.arguments(Merged::kFactorPanels).has_variable() &&
         is_literal(op.arguments(Merged::kActivation), 0) &&
         op.arguments(Merged::kSizes).has_list() &&
         std::ranges::all_of(inputs_of(op), [&](int input) {
           return graph.producer(input) < first && graph.is_immutable(input);
         });
}

void merge(ir::MutableGraph& graph, const std::vector<int>& indices) {
  pb::Value panels, layouts, biases, sizes, results;
  for (const int index : indices) {
    const pb::Op& op = graph.op(index);
    *panels.mutable_list()->add_items() = op.arguments(Merged::kPanels);
    layouts.MergeFrom(op.arguments(Merged::kLayout));
    *biases.mutable_list()->add_items() = op.arguments(Merged::kBias);
    sizes.MergeFrom(op.arguments(Merged::kSizes));
    *results.mutable_list()->add_items() = op.results(0);
    if (index != indices[0]) graph.erase(index);
  }
  pb::Op& first = graph.op(indices[0]);
  ir::Builder::replace(first, "tugline::packed_matmuls",
                       {first.arguments(Merged::kRows), panels, layouts, biases, sizes});
  *first.mutable_results(0) = results;
}

}  // namespace

void merge_matmuls(ir::MutableGraph& graph) {
  // The key is the rows, and the number of dimensions of the result.
  std::map<std::pair<int, int>, std::vector<int>> groups;
  for (int i = 0; i < graph.size(); ++i) {
    const pb::Op& op = graph.op(i);
    if (op.type() != ir::kPackedMatmulOp) continue;
    std::vector<int>& group = groups[{op.arguments(Merged::kRows).variable(),
                                      op.arguments(Merged::kSizes).list().items_size()}];
    if (can_join(graph, op, group.empty() ? i : group[0])) group.push_back(i);
  }
  for (const auto& [key, group] : groups) {
    if (group.size() > 1) merge(graph, group);
  }
}

}  // namespace tugline
