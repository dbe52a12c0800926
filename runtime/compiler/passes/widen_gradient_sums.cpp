#include <algorithm>
#include <map>
#include <vector>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

bool only_adds_to(const ir::Graph& graph, const pb::Op& op, int gradient) {
  return op.type() == "aten::add_.Tensor" && op.arguments(0).variable() == gradient &&
         op.arguments(1).has_variable() && graph[op.arguments(1)].storage() != gradient;
}

/// A hook has used `.grad`, which has its parameter's dtype. So these ops work on a 16-bit copy of
/// the sum, which this returns.
ir::Var use_a_copy(ir::MutableGraph& graph, int gradient, const std::string& dtype,
                   const std::vector<int>& users) {
  ir::Builder before = graph.insert_before(users.front());
  const ir::Var copy = cast_to(before, gradient, dtype);
  for (int i = 0; i < graph.variables().size(); ++i) {
    if (i != gradient && graph[i].storage() == gradient) graph.variable(i).set_storage(copy);
  }
  for (const int user : users)
    renumber(graph.op(user), [&](int index) { return index == gradient ? copy.index : index; });
  return copy;
}

}  // namespace

void widen_gradient_sums(ir::MutableGraph& graph) {
  std::map<int, std::vector<int>> users;
  for (int i = 0; i < graph.variables().size(); ++i) {
    if (graph[i].kind() == pb::Variable::GRADIENT && is_half(graph[i]) &&
        graph[graph[i].parameter()].has_float32_gradient()) {
      users.try_emplace(i);
    }
  }
  for (int i = 0; i < graph.size() && !users.empty(); ++i) {
    for (const int variable : variables_of(graph.op(i))) {
      const auto found = users.find(graph[variable].storage());
      if (found != users.end() && (found->second.empty() || found->second.back() != i))
        found->second.push_back(i);
    }
  }
  // The gradients that copies replace after an op, with those copies.
  std::map<int, std::map<int, int>> copies;
  for (const auto& entry : users) {
    const int gradient = entry.first;
    const std::string dtype = graph[gradient].dtype();
    graph.variable(gradient).set_dtype("float32");
    auto only_adds = [&](int user) { return only_adds_to(graph, graph.op(user), gradient); };
    if (!std::ranges::all_of(entry.second, only_adds)) {
      copies[entry.second.back()][gradient] = use_a_copy(graph, gradient, dtype, entry.second);
      continue;
    }
    for (const int user : entry.second) {
      ir::Builder builder = graph.insert_before(user);
      pb::Value& addend = *graph.op(user).mutable_arguments(1);
      addend = cast_to(builder, addend, "float32");
    }
  }
  for (const auto& [last_user, by_gradient] : copies) {
    ir::Builder builder = graph.insert_before(last_user);
    builder.call({}, {}) = graph.op(last_user);
    graph.erase(last_user);
    for (const auto& [gradient, copy] : by_gradient)
      builder.call_in_place("aten::copy_",
                            {ir::Var(gradient), ir::Var(copy), boolean_value(false)});
  }
}

}  // namespace tugline
