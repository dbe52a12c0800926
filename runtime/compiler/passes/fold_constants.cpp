#include <algorithm>
#include <map>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/exec/executor.h"

namespace tugline {
namespace {

// A larger result is kept only in place of a weight, never beside one.
constexpr int64_t kSmallBytes = int64_t{1} << 20;

/// Ops with the same fingerprint, each by its graph and its index there.
using EqualOps = std::vector<std::pair<ir::MutableGraph*, int>>;

bool reads_only_constants(const Module& module, const ir::Graph& graph, const pb::Op& op) {
  return std::ranges::all_of(inputs_of(op), [&](int input) {
    return graph[input].kind() == pb::Variable::CONSTANT || module.weight(graph, input) != nullptr;
  });
}

/// The bytes of the op's results that are not views.
int64_t bytes_allocated(const ir::Graph& graph, const pb::Op& op) {
  std::set<int> known;
  for (const int input : inputs_of(op)) known.insert(graph[input].storage());
  int64_t bytes = 0;
  for (const int output : outputs_of(op)) {
    if (!known.contains(graph[output].storage())) bytes += byte_count(graph[output]);
  }
  return bytes;
}

/// The bytes of the weights that only the op and its equals read, which are `readers` in all.
int64_t bytes_replaced(Module& module, const ir::Graph& graph, const pb::Op& op, size_t readers) {
  const std::multiset<std::string> read = module.weights_read();
  int64_t bytes = 0;
  for (const int input : inputs_of(op)) {
    if (read.count(graph[input].name()) == readers) bytes += byte_count(graph[input]);
  }
  return bytes;
}

/// Returns nothing if the op fails. It then fails again in a request, which reports the error.
std::optional<std::vector<at::Tensor>> evaluate(const ir::Graph& graph, pb::Op op, State& state) {
  pb::RankProgram program;
  ir::Builder builder(*program.mutable_variables());
  renumber(op, [&](int index) { return builder.add(graph[index]).index; });
  for (const int output : outputs_of(op)) program.add_fetches(output);
  *program.add_bodies()->add_ops() = std::move(op);
  try {
    const std::atomic<bool> never = false;
    std::vector<at::Tensor> results = Executor(std::move(program), state).run_once({}, {}, never);
    if (std::ranges::all_of(results, &at::Tensor::defined)) return results;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool fold(Module& module, const EqualOps& equals) {
  const ir::Graph& first = *equals[0].first;
  const pb::Op& op = first.op(equals[0].second);
  const int64_t bytes = bytes_allocated(first, op);
  const bool is_large = bytes > kSmallBytes;
  // A cast to a wider type doubles a weight.
  if (is_large && bytes > 2 * bytes_replaced(module, first, op, equals.size())) return false;
  const auto results = evaluate(first, op, module.weights());
  if (!results) return false;

  std::vector<std::string> names;
  for (const at::Tensor& result : *results) names.push_back(module.store(result));
  for (const auto& [graph, index] : equals) {
    const std::vector<int> outputs = outputs_of(graph->op(index));
    for (size_t i = 0; i < outputs.size(); ++i) {
      graph->variable(outputs[i]).set_kind(pb::Variable::STATE);
      graph->variable(outputs[i]).set_name(names.at(i));
    }
    graph->erase(index);
  }
  if (is_large) module.release_unread_weights();
  return true;
}

}  // namespace

void fold_constants(Module& module) {
  for (bool has_folded = true; has_folded;) {
    std::map<std::string, EqualOps> ready;
    for (ir::MutableGraph& graph : module.graphs()) {
      for (int i = 0; i < graph.size(); ++i) {
        const pb::Op& op = graph.op(i);
        if (!graph.is_erased(i) && reads_only_constants(module, graph, op) && graph.is_pure(op))
          ready[graph.fingerprint(op)].emplace_back(&graph, i);
      }
    }
    has_folded = false;
    for (const auto& [fingerprint, equals] : ready) has_folded |= fold(module, equals);
  }
}

void forget_erased_weights(Module& module) {
  for (pb::RankProgram& program : module.programs()) {
    for (pb::Variable& variable : *program.mutable_variables()) {
      if (is_persistent(variable) && !module.weights().contains(variable.name()) &&
          !variable.lazy())
        variable.set_kind(pb::Variable::TEMPORARY);
    }
  }
}

}  // namespace tugline
