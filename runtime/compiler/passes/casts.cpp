#include "runtime/compiler/passes/casts.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/compiler/passes/layouts.h"

namespace tugline {
namespace {

constexpr int kCastMemoryFormat = 6;

/// Whether the example fills its memory without gaps or overlaps, so that a copy keeps its strides.
bool fills_its_memory(const pb::Variable& variable) {
  const std::vector<int64_t> strides = example_strides(variable);
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int dim = 0; dim < std::ssize(strides); ++dim) {
    if (variable.sizes(dim) > 1) dims.emplace_back(strides[dim], variable.sizes(dim));
  }
  std::ranges::sort(dims);
  int64_t elements = 1;
  return std::ranges::all_of(dims, [&](const auto& dim) {
    return dim.first == std::exchange(elements, elements * dim.second);
  });
}

}  // namespace

bool is_float_or_half(const ir::Graph& graph, ir::Var variable) {
  return graph.is_float(variable) ||
         (variable.index >= 0 && is_half(graph[variable]) && !graph[variable].sparse());
}

bool is_row_major_float_or_half(const ir::Graph& graph, ir::Var variable) {
  return is_float_or_half(graph, variable) && is_row_major(graph[variable]);
}

bool is_cast(const ir::Graph& graph, const pb::Op& op) {
  if (op.type() != kCastOp || op.arguments_size() <= kCastMemoryFormat) return false;
  const ir::Var source = op.arguments(0);
  const ir::Var result = op.results(0);
  const pb::Value& format = op.arguments(kCastMemoryFormat);
  return is_float_or_half(graph, source) && is_float_or_half(graph, result) &&
         graph[source].dtype() != graph[result].dtype() &&
         graph[source].device() == graph[result].device() &&
         (!format.has_memory_format() || format.memory_format() == "preserve_format");
}

bool is_weight_cast(const ir::Graph& graph, const pb::Op& op) {
  if (!is_cast(graph, op)) return false;
  const pb::Value& weight = op.arguments(0);
  return graph[weight].kind() == pb::Variable::STATE && graph.is_float(weight) &&
         !graph.is_written(weight);
}

const pb::Value& before_widening(const ir::Graph& graph, const pb::Value& value) {
  const pb::Op* op = graph.solely_produced_by(value, kCastOp);
  const bool is_bypassed = op != nullptr && is_cast(graph, *op) && graph.is_float(value) &&
                           graph.is_unchanged_from(graph.producer(value), op->arguments(0));
  return is_bypassed ? op->arguments(0) : value;
}

ir::Var add_like_cast(ir::Builder& builder, ir::Var original, const std::string& dtype) {
  const pb::Variable& source = builder[original];
  const ir::Var added = builder.temporary_like(source);
  pb::Variable& cast = builder.variable(added);
  cast.set_dtype(dtype);
  cast.set_sparse(source.sparse());
  *cast.mutable_symbolic_sizes() = source.symbolic_sizes();
  if (fills_its_memory(source)) {
    *cast.mutable_strides() = source.strides();
    *cast.mutable_example_strides() = source.example_strides();
  }
  return added;
}

pb::Op& add_cast(ir::Builder& builder, ir::Var source, ir::Var result) {
  pb::Value dtype;
  dtype.set_dtype(builder[result].dtype());
  return builder.call(kCastOp, {source, dtype, {}, {}, {}, boolean_value(false), {}}, {result});
}

ir::Var cast_to(ir::Builder& builder, ir::Var source, const std::string& dtype) {
  const ir::Var result = add_like_cast(builder, source, dtype);
  add_cast(builder, source, result);
  return result;
}

}  // namespace tugline
