#include <algorithm>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/writing.h"
#include "runtime/ir/sources.h"

namespace tugline {
namespace {

// Beyond this, a block's scores outgrow the cache, and libtorch's running softmax is the better.
constexpr int64_t kMostKeys = 512;
// Beyond this, libtorch's vector loops and threads repay what it takes to set them up.
constexpr int64_t kMostSquaredErrors = 8192;

bool is_absent_or_float(const Sources& sources, const pb::Value& value) {
  return !value.has_variable() || sources.is_float(value);
}

/// `first` is the index of the query, and `options` that of the dropout rate.
void substitute_attention(pb::Op& op, const Sources& sources, int first, int options) {
  const pb::Op given = op;
  const auto& a = given.arguments();
  const auto& query = sources[a[first]].sizes();
  for (const int i : {first, first + 1, first + 2}) {
    const auto& sizes = sources[a[i]].sizes();
    const bool fits = sizes.size() == 4 && sources[a[i]].strides_size() == 4 &&
                      sizes[0] == query[0] && sizes[1] == query[1] && sizes[3] == query[3];
    if (!fits || !sources.is_float(a[i]) || element_count(sources[a[i]]) == 0) return;
  }
  if (sources[a[first + 1]].sizes(2) > kMostKeys || !is_literal(a[options], 0) ||
      !is_absent_or_float(sources, a[options + 2])) {
    return;
  }
  // Later views rely on the layout that libtorch's results had.
  std::vector<int64_t> strides;
  for (int i = 0; i < (first == 0 ? 1 : 3); ++i) {
    if (!op.results(i).has_variable()) return;
    const auto& captured = sources[op.results(i)].strides();
    if (captured.size() != 4 || captured[3] != 1) return;
    strides.insert(strides.end(), captured.begin(), captured.end());
  }
  op.set_type(first == 0 ? "tugline::short_attention" : "tugline::short_attention_backward");
  op.mutable_arguments()->DeleteSubrange(options, 1);
  *op.add_arguments() = integers_value(strides);
}

void substitute_batch_norm(pb::Op& op, const Sources& sources) {
  const auto a = op.arguments();
  auto is_usable = [&](const pb::Value& value) { return is_absent_or_float(sources, value); };
  const bool trains = a[5].boolean();
  if (trains && sources.is_plain(a[0]) && sources[a[0]].sizes_size() > 2 &&
      sources.is_plain(op.results(0)) && std::all_of(a.begin() + 1, a.begin() + 5, is_usable)) {
    recast(op, "tugline::batch_norm", {a[0], a[1], a[2], a[3], a[4], a[6], a[7]});
  }
}

void substitute_batch_norm_backward(pb::Op& op, const Sources& sources) {
  const auto a = op.arguments();
  const bool has_plain_result = !op.results(0).has_variable() || sources.is_plain(op.results(0));
  if (sources.source(a[5], "tugline::batch_norm") != nullptr && has_plain_result)
    recast(op, "tugline::batch_norm_backward", {a[0], a[1], a[2], a[5], a[6]});
}

void substitute_max_pool(pb::Op& op, const Sources& sources) {
  const auto a = op.arguments();
  // Without a stride, windows abut.
  const pb::Value& stride = a[2].list().items().empty() ? a[1] : a[2];
  const pb::Value window = window_value({a[1], stride, a[3], a[4]});
  const auto& numbers = window.list().items();
  const bool rounds_up = a[5].boolean();
  if (sources.is_plain(a[0]) && sources[a[0]].sizes_size() == 4 && !rounds_up &&
      sources.is_plain(op.results(0)) && is_literal(numbers[6], 1) && is_literal(numbers[7], 1)) {
    recast(op, "tugline::max_pool", {a[0], window});
  }
}

/// `first` is the index of the prediction.
void substitute_squared_error(pb::Op& op, const Sources& sources, int first) {
  const pb::Value& x = op.arguments(first);
  const pb::Value& target = op.arguments(first + 1);
  const bool is_mean = is_literal(op.arguments(first + 2), 1);
  if (is_mean && sources.is_plain(x) && sources.is_plain(target) &&
      element_count(sources[x]) <= kMostSquaredErrors &&
      std::ranges::equal(sources[x].sizes(), sources[target].sizes())) {
    op.set_type(first == 0 ? "tugline::mean_squared_error"
                           : "tugline::mean_squared_error_backward");
    op.mutable_arguments()->RemoveLast();
  }
}

}  // namespace

void substitute_kernels(pb::Program& program) {
  const Sources sources(program);
  const std::string attention = "aten::_scaled_dot_product_flash_attention_for_cpu";
  for (pb::Op& op : *program.mutable_ops()) {
    const std::string type = op.type();
    if (type == attention) substitute_attention(op, sources, 0, 3);
    if (type == attention + "_backward") substitute_attention(op, sources, 1, 6);
    if (type == "aten::native_batch_norm") substitute_batch_norm(op, sources);
    if (type == "aten::native_batch_norm_backward") substitute_batch_norm_backward(op, sources);
    if (type == "aten::max_pool2d_with_indices") substitute_max_pool(op, sources);
    if (type == "aten::mse_loss") substitute_squared_error(op, sources, 0);
    if (type == "aten::mse_loss_backward") substitute_squared_error(op, sources, 1);
  }
}

}  // namespace tugline
