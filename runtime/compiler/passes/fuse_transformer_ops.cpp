#include <algorithm>

#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

bool is_fusible(const ir::Graph& graph, const pb::Op& op) {
  return std::ranges::all_of(variables_of(op), [&](int index) {
    return graph.is_float(index) && graph.is_immutable(index);
  });
}

const pb::Op* fusible_producer(const ir::Graph& graph, ir::Var value, std::string_view type) {
  const pb::Op* op = graph.solely_produced_by(value, type);
  return op != nullptr && is_fusible(graph, *op) ? op : nullptr;
}

bool is_last_dim(const pb::Value& dim, const pb::Variable& tensor) {
  return is_literal(dim, -1) || is_literal(dim, tensor.sizes_size() - 1);
}

/// Returns epsilon if `factor` is `rsqrt(mean(x², -1) + epsilon)`.
const pb::Value* epsilon_of(const ir::Graph& graph, ir::Var factor, ir::Var x) {
  const pb::Op* root = fusible_producer(graph, factor, "aten::rsqrt");
  const pb::Op* sum =
      root ? fusible_producer(graph, root->arguments(0), "aten::add.Tensor") : nullptr;
  if (sum == nullptr || !sum->arguments(1).has_real() || !is_literal(sum->arguments(2), 1))
    return nullptr;
  const pb::Op* mean = fusible_producer(graph, sum->arguments(0), "aten::mean.dim");
  if (mean == nullptr || mean->arguments(1).list().items_size() != 1 ||
      !is_last_dim(mean->arguments(1).list().items(0), graph[x]) || !mean->arguments(2).boolean()) {
    return nullptr;
  }
  const pb::Op* square = fusible_producer(graph, mean->arguments(0), "aten::pow.Tensor_Scalar");
  const bool is_of_x = square != nullptr && ir::Var(square->arguments(0)).index == x.index &&
                       is_literal(square->arguments(1), 2);
  return is_of_x ? &sum->arguments(1) : nullptr;
}

void fuse_rms_norm(const Module& module, const ir::Graph& graph, pb::Op& product) {
  for (const int side : {0, 1}) {
    const ir::Var x = product.arguments(side), other = product.arguments(1 - side);
    if (x < 0 || other < 0) return;
    if (const pb::Value* epsilon = epsilon_of(graph, other, x);
        epsilon && graph[x].sizes_size() > 0)
      return ir::Builder::replace(product, ir::kRmsNormOp, {x, {}, *epsilon});
    const pb::Op* norm = fusible_producer(graph, x, ir::kRmsNormOp);
    const at::Tensor* weight = module.weight(graph, other);
    if (norm != nullptr && !norm->arguments(1).has_variable() && weight != nullptr &&
        weight->dim() == 1 && weight->is_contiguous() &&
        weight->size(0) == *graph[x].sizes().rbegin()) {
      return ir::Builder::replace(product, ir::kRmsNormOp,
                                  {norm->arguments(0), other, norm->arguments(2)});
    }
  }
}

/// Whether `value` is `x[..., begin:end]`, where an end of the width also stands for any beyond.
bool is_slice_of(const ir::Graph& graph, ir::Var value, ir::Var x, int64_t begin, int64_t end) {
  const pb::Op* slice = graph.produced_by(value, "aten::slice.Tensor");
  return slice != nullptr && ir::Var(slice->arguments(0)).index == x.index &&
         inputs_of(*slice).size() == 1 && is_last_dim(slice->arguments(1), graph[x]) &&
         slice->arguments(2).integer() == begin && is_literal(slice->arguments(4), 1) &&
         std::min(slice->arguments(3).integer(), graph[x].sizes(3)) == end;
}

/// Whether `value` is `cat(-x[..., half:], x[..., :half])`.
bool is_half_turn_of(const ir::Graph& graph, ir::Var value, ir::Var x) {
  const pb::Op* join = fusible_producer(graph, value, "aten::cat");
  if (join == nullptr || join->arguments(0).list().items_size() != 2 ||
      !is_last_dim(join->arguments(1), graph[x])) {
    return false;
  }
  const Values& halves = join->arguments(0).list().items();
  const pb::Op* negation = fusible_producer(graph, halves[0], "aten::neg");
  const int64_t width = graph[x].sizes(3);
  return negation != nullptr && width % 2 == 0 &&
         is_slice_of(graph, negation->arguments(0), x, width / 2, width) &&
         is_slice_of(graph, halves[1], x, 0, width / 2);
}

void fuse_rotary(const ir::Graph& graph, pb::Op& sum) {
  const ir::Var result = sum.results(0);
  // The fused op has other strides, which these readers do not mind.
  if (graph.use_count(result) != 1 || graph.is_fetched(result)) return;
  const std::string& reader = graph.op(graph.last_use(result)).type();
  if (reader != ir::kPagedAttentionOp || !is_literal(sum.arguments(2), 1)) return;
  const pb::Op* straight = fusible_producer(graph, sum.arguments(0), "aten::mul.Tensor");
  const pb::Op* turned = fusible_producer(graph, sum.arguments(1), "aten::mul.Tensor");
  if (straight == nullptr || turned == nullptr) return;
  const ir::Var x = straight->arguments(0), cos = straight->arguments(1),
                sin = turned->arguments(1);
  auto has_rows_of_x = [&](ir::Var table) {
    return table >= 0 && graph[table].sizes_size() > 0 &&
           *graph[table].sizes().rbegin() == graph[x].sizes(3);
  };
  if (x >= 0 && std::ranges::equal(graph[x].sizes(), graph[result].sizes()) && has_rows_of_x(cos) &&
      has_rows_of_x(sin) && is_half_turn_of(graph, turned->arguments(0), x)) {
    ir::Builder::replace(sum, ir::kRotaryOp, {x, cos, sin});
  }
}

}  // namespace

void fuse_transformer_ops(Module& module) {
  for (ir::MutableGraph& graph : module.graphs()) {
    for (pb::Op& op : graph.ops()) {
      if (op.type() == "aten::mul.Tensor" && is_fusible(graph, op))
        fuse_rms_norm(module, graph, op);
      if (op.type() == "aten::add.Tensor" && is_fusible(graph, op)) fuse_rotary(graph, op);
    }
  }
}

}  // namespace tugline
