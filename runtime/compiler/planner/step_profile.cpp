#include "runtime/compiler/planner/step_profile.h"

#include <algorithm>
#include <map>

#include "runtime/compiler/passes/casts.h"
#include "runtime/ir/graph.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

/// Marks the storages that hold a weight's gradient on its way to the sum.
std::vector<bool> weight_gradients(const ir::Graph& graph) {
  std::vector<bool> marked(graph.variables().size());
  for (int i = 0; i < graph.variables().size(); ++i)
    marked[i] = graph[i].kind() == pb::Variable::GRADIENT;
  for (int index = graph.size() - 1; index >= 0; --index) {
    const pb::Op& op = graph.op(index);
    const bool keeps_shape = graph.accumulates_gradient(op) || has_trait(op, ir::kElementwise) ||
                             has_trait(op, ir::kCopy) || op.type() == ir::kElementwiseOp;
    if (op.role() != pb::BACKWARD || !keeps_shape) continue;
    std::vector<int> results = outputs_of(op);
    results.insert(results.end(), op.writes().begin(), op.writes().end());
    for (const int result : results) {
      if (!marked[graph[result].storage()]) continue;
      for (const int input : inputs_of(op)) {
        if (element_count(graph[input]) == element_count(graph[result]))
          marked[graph[input].storage()] = true;
      }
    }
  }
  return marked;
}

/// Marks the storages whose size follows the rows: those that are computed from the batch, except
/// scalars and the gradients of weights.
std::vector<bool> storages_with_rows(const pb::Program& program, const ir::Graph& graph) {
  const std::vector<bool> is_like_a_weight = weight_gradients(graph);
  std::vector<bool> has_rows(program.variables_size());
  for (const int feed : program.feeds())
    has_rows[graph[feed].storage()] = element_count(graph[feed]) > 1;
  for (const pb::Op& op : program.ops()) {
    if (std::ranges::none_of(inputs_of(op), [&](int in) { return has_rows[graph[in].storage()]; }))
      continue;
    std::vector<int> results = outputs_of(op);
    results.insert(results.end(), op.writes().begin(), op.writes().end());
    for (const int result : results) {
      const int storage = graph[result].storage();
      if (graph[storage].kind() == pb::Variable::TEMPORARY && !is_like_a_weight[storage])
        has_rows[storage] = element_count(graph[storage]) > 1;
    }
  }
  return has_rows;
}

RowScaled scaled_if(bool has_rows, double amount) {
  return has_rows ? RowScaled{.per_rows = amount} : RowScaled{.fixed = amount};
}

StepProfile::Op profile_of(const pb::Op& op, const ir::Graph& graph,
                           const std::vector<bool>& has_rows, Processor processor) {
  double all_bytes = 0;
  double row_bytes = 0;
  double largest = 0;
  for (const int variable : variables_of(op)) {
    const auto bytes = static_cast<double>(byte_count(graph[variable]));
    all_bytes += bytes;
    row_bytes += has_rows[graph[variable].storage()] ? bytes : 0;
    largest = std::max(largest, bytes);
  }
  const bool touches_only_rows = has_trait(op, ir::kLookup) || op.type() == ir::kAddToRowsOp;
  const double share = row_bytes == 0 ? 0 : touches_only_rows ? 1 : row_bytes / all_bytes;
  const OpTime time = op_time(op, graph.variables(), processor);
  return {.position = op.position(),
          .is_forward = op.role() == pb::FORWARD,
          .serial = time.serial,
          .arithmetic = scaled_if(row_bytes > 0, time.arithmetic),
          .memory = {time.memory * (1 - share), time.memory * share},
          .collective = scaled_if(row_bytes > 0, collective_passes(op) * largest)};
}

}  // namespace

StepProfile::StepProfile(const pb::Program& program, Processor processor)
    : crossings(position_count(program) + 1) {
  const ir::Graph graph(program);
  const std::vector<bool> has_rows = storages_with_rows(program, graph);
  std::map<int, Buffer> by_storage;
  // For each storage, the positions at which the forward pass touches it.
  std::map<int, ir::Graph::Positions> spans;
  for (int index = 0; index < graph.size(); ++index) {
    const pb::Op& op = graph.op(index);
    ops.push_back(profile_of(op, graph, has_rows, processor));
    for (const int variable : variables_of(op)) {
      const int storage = graph[variable].storage();
      if (graph[storage].kind() != pb::Variable::TEMPORARY) continue;
      const RowScaled bytes =
          scaled_if(has_rows[storage], static_cast<double>(byte_count(graph[storage])));
      by_storage.try_emplace(storage, Buffer{bytes, index}).first->second.last = index;
      if (op.role() != pb::FORWARD) continue;
      ir::Graph::Positions& span = spans[storage];
      span = {std::min(span.first, op.position()), std::max(span.last, op.position())};
    }
  }
  for (const auto& [storage, buffer] : by_storage) buffers.push_back(buffer);

  for (const auto& [storage, span] : spans) {
    const RowScaled& bytes = by_storage.at(storage).bytes;
    for (const auto& [position, sign] : {std::pair(span.first + 1, 1), {span.last + 1, -1}}) {
      crossings[position].fixed += sign * bytes.fixed;
      crossings[position].per_rows += sign * bytes.per_rows;
    }
  }
  for (size_t position = 1; position < crossings.size(); ++position) {
    crossings[position].fixed += crossings[position - 1].fixed;
    crossings[position].per_rows += crossings[position - 1].per_rows;
  }

  std::map<int, const pb::Variable*> gradients;
  for (const pb::Variable& variable : program.variables()) {
    if (variable.kind() == pb::Variable::GRADIENT) gradients[variable.parameter()] = &variable;
  }
  std::map<int, int64_t> cast_bytes;
  for (const pb::Op& op : graph.ops()) {
    if (is_weight_cast(graph, op))
      cast_bytes[op.arguments(0).variable()] = byte_count(graph[op.results(0)]);
  }
  for (int i = 0; i < program.variables_size(); ++i) {
    const auto [first, last] = graph.positions(i);
    if (graph[i].kind() == pb::Variable::STATE && last >= 0)
      state.push_back({&graph[i], gradients[i], first, last, cast_bytes[i]});
  }
}

}  // namespace tugline
