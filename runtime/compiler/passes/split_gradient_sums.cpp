#include <algorithm>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/exec/optimizer_ops.h"

namespace tugline {
namespace {

/// Whether `value` is the sum of two terms that could each be added to the gradient.
bool is_sum_of_terms(const ir::Graph& graph, const pb::Value& value, const pb::Value& gradient) {
  const pb::Op* op = graph.solely_produced_by(value, "aten::add.Tensor");
  auto fits = [&](const pb::Value& term) {
    return graph.producer(term) >= 0 && !graph[term].sparse() &&
           graph[term].dtype() == graph[value].dtype() &&
           std::ranges::equal(graph[term].sizes(), graph[gradient].sizes()) &&
           graph.is_unchanged(term);
  };
  return op != nullptr && is_literal(op->arguments(2), 1) && graph.is_unchanged(value) &&
         fits(op->arguments(0)) && fits(op->arguments(1));
}

/// Replaces the tree of additions that produces `total`. Each term is accumulated where the tree
/// read it.
void accumulate_terms(ir::MutableGraph& graph, const pb::Value& total, const pb::Value& gradient) {
  ir::Builder variables = graph.builder();
  const ir::Var partial = add_partial_sum(variables, gradient);
  for (std::vector<int> sums{graph.producer(total)}; !sums.empty();) {
    const int at = sums.back();
    sums.pop_back();
    graph.erase(at);
    for (const pb::Value& term : {graph.op(at).arguments(0), graph.op(at).arguments(1)}) {
      if (is_sum_of_terms(graph, term, gradient)) {
        sums.push_back(graph.producer(term));
        continue;
      }
      const pb::Op& producer = graph.op(graph.producer(term));
      const int position = (producer.role() == pb::BACKWARD ? producer : graph.op(at)).position();
      ir::Builder builder = graph.insert_before(at);
      ir::Var addend = term;
      if (graph[term].dtype() != graph[gradient].dtype()) {
        addend = add_like_cast(builder, term, graph[gradient].dtype());
        add_cast(builder, term, addend).set_position(position);
      }
      builder.call_in_place("aten::add_.Tensor", {partial, addend, integer_value(1)})
          .set_position(position);
    }
  }
}

}  // namespace

void split_gradient_sums(ir::MutableGraph& graph) {
  for (int i = 0; i < graph.size(); ++i) {
    const pb::Op& op = graph.op(i);
    if (!graph.accumulates_gradient(op)) continue;
    // A hook that reads the gradient must see all of it.
    const pb::Value& gradient = op.arguments(0);
    const pb::Value& total = before_widening(graph, op.arguments(1));
    if (graph.use_count(gradient) != 1 || !is_sum_of_terms(graph, total, gradient)) continue;
    if (&total != &op.arguments(1)) graph.erase(graph.producer(op.arguments(1)));
    accumulate_terms(graph, total, gradient);
    graph.erase(i);
  }
}

}  // namespace tugline
