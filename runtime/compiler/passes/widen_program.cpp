#include "runtime/compiler/passes/widen_program.h"

#include <algorithm>
#include <map>

#include "runtime/compiler/passes/casts.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/cpu/kernels.h"

namespace tugline {
namespace {

template <class Predicate>
bool any_op(const Ops& ops, const Predicate& predicate) {
  return std::ranges::any_of(ops, [&](const pb::Op& op) {
    return predicate(op) || std::ranges::any_of(op.blocks(), [&](const pb::Block& block) {
             return any_op(block.ops(), predicate);
           });
  });
}

void widen_variable(pb::Variable& variable) {
  const auto format = variable.dtype() == "float16" ? cpu::Half::kFloat16 : cpu::Half::kBfloat16;
  std::vector<uint16_t> halves(variable.data().size() / sizeof(uint16_t));
  std::vector<float> floats(halves.size());
  variable.data().copy(reinterpret_cast<char*>(halves.data()), halves.size() * sizeof(uint16_t));
  cpu::kernels().widen(format, halves.data(), floats.data(), std::ssize(halves));
  if (!floats.empty()) variable.set_data(floats.data(), floats.size() * sizeof(float));
  variable.set_dtype("float32");
}

void widen_dtype_arguments(Ops& ops) {
  for (pb::Op& op : ops) {
    for (pb::Value& argument : *op.mutable_arguments()) {
      if (argument.dtype() == "bfloat16" || argument.dtype() == "float16")
        argument.set_dtype("float32");
    }
    for (pb::Block& block : *op.mutable_blocks()) widen_dtype_arguments(*block.mutable_ops());
  }
}

/// Whether the variable fills its memory at any sizes, so that a copy would have its strides.
bool is_dense(const ir::Graph& graph, ir::Var variable) {
  if (graph[variable].storage() == variable) return true;
  if (graph.producer(variable) < 0) return false;
  const pb::Op& view = graph.op(graph.producer(variable));
  return (has_trait(view, ir::kReshape) || has_trait(view, ir::kTranspose)) &&
         is_dense(graph, view.arguments(0));
}

/// Bypasses the casts that now only copy, so that later passes see what a float32 model has.
void bypass_casts(pb::Program& program, const std::vector<bool>& was_cast) {
  ir::MutableGraph graph(program);
  std::map<int, int> storages;
  graph.forward_values([&](int index, const pb::Op& op) {
    if (!was_cast[index]) return;
    const ir::Var source = op.arguments(0), copy = op.results(0);
    if (!graph.is_immutable(source) || !graph.is_immutable(copy) || graph.is_fetched(copy) ||
        graph.is_addressed_by_offset(copy) || !is_dense(graph, source))
      return;
    graph.replace_uses(copy, source);
    graph.erase(index);
    const int storage = graph[source].storage();
    storages[copy] = storages.contains(storage) ? storages[storage] : storage;
  });
  graph.commit();
  for (pb::Variable& variable : *program.mutable_variables()) {
    if (storages.contains(variable.storage())) variable.set_storage(storages[variable.storage()]);
  }
}

}  // namespace

bool reinterprets_halves(const pb::Program& program) {
  return any_op(program.ops(), [&](const pb::Op& op) {
    return op.type() == "aten::view.dtype" && std::ranges::any_of(variables_of(op), [&](int index) {
             return is_half(program.variables(index));
           });
  });
}

void widen_program(pb::Program& program, int kept_feeds, int kept_fetches) {
  if (program.ops().empty()) return;
  std::vector<bool> was_cast;
  const ir::Graph original(program);
  for (const pb::Op& op : original.ops()) was_cast.push_back(is_cast(original, op));
  std::map<int, std::string> narrow_dtypes;
  for (int i = 0; i < program.variables_size(); ++i) {
    if (!is_half(program.variables(i))) continue;
    narrow_dtypes[i] = program.variables(i).dtype();
    widen_variable(*program.mutable_variables(i));
  }
  widen_dtype_arguments(*program.mutable_ops());
  const pb::Op last = *program.ops().rbegin();
  Ops ops;
  ir::Builder builder(program);
  builder.into(ops, program.ops(0));
  for (int i = 0; i < kept_feeds; ++i) {
    const int wide = program.feeds(i);
    if (!narrow_dtypes.contains(wide)) continue;
    const ir::Var feed = builder.add(builder[wide]);
    builder.variable(feed).set_dtype(narrow_dtypes[wide]);
    builder.variable(wide).set_kind(pb::Variable::TEMPORARY);
    builder.variable(wide).clear_name();
    program.set_feeds(i, feed);
    add_cast(builder, feed, wide);
  }
  was_cast.insert(was_cast.begin(), ops.size(), false);
  ops.MergeFrom(program.ops());
  builder.into(ops, last);
  for (int i = 0; i < kept_fetches; ++i) {
    const int wide = program.fetches(i);
    if (narrow_dtypes.contains(wide))
      program.set_fetches(i, cast_to(builder, wide, narrow_dtypes[wide]));
  }
  was_cast.resize(ops.size());
  program.mutable_ops()->Swap(&ops);
  bypass_casts(program, was_cast);
}

}  // namespace tugline
