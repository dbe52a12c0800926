#include <algorithm>

#include "runtime/base/text.h"
#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/layouts.h"
#include "runtime/compiler/passes/own_ops.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/kernels/size_limits.h"

namespace tugline {
namespace {

bool is_absent_or_float(const ir::Graph& graph, const pb::Value& value) {
  return !value.has_variable() || graph.is_float(value);
}

/// `first` is the index of the query, and `options` that of the dropout rate.
void substitute_attention(pb::Op& op, const ir::Graph& graph, int first, int options) {
  const pb::Op given = op;
  const auto& a = given.arguments();
  const auto& query = graph[a[first]].sizes();
  for (const int i : {first, first + 1, first + 2}) {
    const auto& sizes = graph[a[i]].sizes();
    const bool fits =
        sizes.size() == 4 && sizes[0] == query[0] && sizes[1] == query[1] && sizes[3] == query[3];
    if (!fits || !graph.is_float(a[i]) || element_count(graph[a[i]]) == 0) return;
  }
  const pb::Variable& key = graph[a[first + 1]];
  const bool may_be_short = key.sizes(2) <= kMostKeys || has_dynamic_size(key, 2);
  if (!may_be_short || !is_literal(a[options], 0) || !is_absent_or_float(graph, a[options + 2]))
    return;
  // Later views rely on the layout that libtorch's results had.
  std::vector<int64_t> strides;
  for (int i = 0; i < (first == 0 ? 1 : 3); ++i) {
    if (!op.results(i).has_variable()) return;
    const std::vector<int64_t> captured = example_strides(graph[op.results(i)]);
    if (captured.size() != 4 || captured[3] != 1) return;
    strides.insert(strides.end(), captured.begin(), captured.end());
  }
  op.set_type(cat(ir::kShortAttentionOp, first == 0 ? "" : "_backward"));
  op.mutable_arguments()->DeleteSubrange(options, 1);
  *op.add_arguments() = integers_value(strides);
}

void substitute_batch_norm(pb::Op& op, const ir::Graph& graph) {
  const auto a = op.arguments();
  auto is_usable = [&](const pb::Value& value) {
    return !value.has_variable() || is_float_or_half(graph, value);
  };
  const bool trains = a[5].boolean();
  if (trains && is_row_major_float_or_half(graph, a[0]) && graph[a[0]].sizes_size() > 2 &&
      is_row_major_float_or_half(graph, op.results(0)) &&
      std::all_of(a.begin() + 1, a.begin() + 5, is_usable)) {
    ir::Builder::replace(op, ir::kBatchNormOp, {a[0], a[1], a[2], a[3], a[4], a[6], a[7]});
  }
}

void substitute_batch_norm_backward(pb::Op& op, const ir::Graph& graph) {
  const auto a = op.arguments();
  const bool has_contiguous_result =
      !op.results(0).has_variable() || is_row_major_float_or_half(graph, op.results(0));
  if (graph.produced_by(a[5], ir::kBatchNormOp) != nullptr && has_contiguous_result)
    ir::Builder::replace(op, cat(ir::kBatchNormOp, "_backward"), {a[0], a[1], a[2], a[5], a[6]});
}

void substitute_max_pool(pb::Op& op, const ir::Graph& graph) {
  const auto a = op.arguments();
  // The stride defaults to the window's size.
  const pb::Value& stride = a[2].list().items().empty() ? a[1] : a[2];
  const pb::Value window = window_value({a[1], stride, a[3], a[4]});
  const auto& numbers = window.list().items();
  const bool rounds_up = a[5].boolean();
  if (is_row_major_float_or_half(graph, a[0]) && graph[a[0]].sizes_size() == 4 && !rounds_up &&
      is_row_major_float_or_half(graph, op.results(0)) && is_literal(numbers[6], 1) &&
      is_literal(numbers[7], 1)) {
    ir::Builder::replace(op, ir::kMaxPoolOp, {a[0], window});
  }
}

/// `first` is the index of the prediction.
void substitute_squared_error(pb::Op& op, const ir::Graph& graph, int first) {
  const pb::Value& x = op.arguments(first);
  const pb::Value& target = op.arguments(first + 1);
  const bool is_mean = is_literal(op.arguments(first + 2), 1);
  if (is_mean && is_row_major_float(graph, x) && is_row_major_float(graph, target) &&
      (element_count(graph[x]) <= kMostSquaredErrors || has_dynamic_size(graph[x])) &&
      have_equal_sizes(graph[x], graph[target])) {
    op.set_type(cat(ir::kMseOp, first == 0 ? "" : "_backward"));
    op.mutable_arguments()->RemoveLast();
  }
}

}  // namespace

void substitute_kernels(ir::MutableGraph& graph) {
  const std::string attention = "aten::_scaled_dot_product_flash_attention_for_cpu";
  for (pb::Op& op : graph.ops()) {
    const std::string type = op.type();
    if (type == attention) substitute_attention(op, graph, 0, 3);
    if (type == attention + "_backward") substitute_attention(op, graph, 1, 6);
    if (type == "aten::native_batch_norm") substitute_batch_norm(op, graph);
    if (type == "aten::native_batch_norm_backward") substitute_batch_norm_backward(op, graph);
    if (type == "aten::max_pool2d_with_indices") substitute_max_pool(op, graph);
    if (type == "aten::mse_loss") substitute_squared_error(op, graph, 0);
    if (type == "aten::mse_loss_backward") substitute_squared_error(op, graph, 1);
  }
}

}  // namespace tugline
