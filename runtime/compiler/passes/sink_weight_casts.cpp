#include <algorithm>
#include <map>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

/// The ops that make a weight's cast or a view of it, by their results.
using CastOps = std::map<int, const pb::Op*>;

/// Appends the ops that make `variable` anew from the weight, and returns the new variable.
ir::Var repeat_cast(ir::Builder& builder, const CastOps& casts, int variable) {
  const pb::Op& original = *casts.at(variable);
  ir::Var source = original.arguments(0);
  const bool is_view = casts.contains(source);
  if (is_view) source = repeat_cast(builder, casts, source);
  const ir::Var result = builder.add(builder[variable]);
  builder.variable(result).clear_name();
  if (is_view) builder.variable(result).set_storage(builder[source].storage());
  pb::Op& op = builder.call(original.type(), {}, {result});
  *op.mutable_arguments() = original.arguments();
  *op.mutable_arguments(0) = source;
  return result;
}

}  // namespace

void sink_weight_casts(ir::MutableGraph& graph) {
  CastOps casts;
  auto is_view_of_a_cast = [&](const pb::Op& op) {
    return has_trait(op, ir::kView) && op.writes().empty() && inputs_of(op).size() == 1 &&
           casts.contains(ir::Var(op.arguments(0)));
  };
  for (int i = 0; i < graph.size(); ++i) {
    pb::Op& op = graph.op(i);
    if (is_weight_cast(graph, op) || is_view_of_a_cast(op)) {
      const pb::Value& result = op.results(0);
      if (graph.is_immutable(result) && !graph.is_fetched(result)) casts[result.variable()] = &op;
      continue;
    }
    // A result on the cast's memory would have to move with it.
    auto is_on_a_cast = [&](int output) { return casts.contains(graph[output].storage()); };
    if (casts.empty() || std::ranges::any_of(outputs_of(op), is_on_a_cast)) continue;
    std::map<int, int> repeats;
    renumber(op, [&](int variable) {
      if (!casts.contains(variable)) return variable;
      ir::Builder builder = graph.insert_before(i);
      if (!repeats.contains(variable)) repeats[variable] = repeat_cast(builder, casts, variable);
      return repeats[variable];
    });
  }
}

}  // namespace tugline
