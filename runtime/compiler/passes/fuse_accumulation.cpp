#include <algorithm>

#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/layouts.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

/// The input of the reshape that produces `value`, if `sum` can be viewed in that input's shape.
const pb::Value& before_reshape(const ir::Graph& graph, const pb::Value& value,
                                const pb::Value& sum) {
  const int index = graph.producer(value);
  const bool is_reshaped = index >= 0 && has_trait(graph.op(index), ir::kReshape) &&
                           graph.use_count(value) == 1 && is_contiguous(graph[sum]);
  return is_reshaped ? graph.op(index).arguments(0) : value;
}

/// Calls `fuse(sum, addend)` for each addition to a gradient. `fuse` returns true if it has made
/// the addend's producer accumulate into the sum, and the addition is then erased. The fused op
/// stays in the producer's place, where its operands are known to be unchanged.
template <class Fuse>
void fuse_additions(ir::MutableGraph& graph, const Fuse& fuse) {
  for (int i = 0; i < graph.size(); ++i) {
    const pb::Op& op = graph.op(i);
    if (!graph.accumulates_gradient(op)) continue;
    const pb::Value& sum = op.arguments(0);
    const pb::Value& addend = before_widening(graph, op.arguments(1));
    if (!fuse(sum, before_reshape(graph, addend, sum))) continue;
    graph.erase(i);
    // These are the views and the cast between the producer and the addition.
    for (int at = graph.producer(op.arguments(1)); graph.op(at).writes().empty();
         at = graph.producer(graph.op(at).arguments(0))) {
      graph.erase(at);
    }
  }
}

}  // namespace

void fuse_accumulation(ir::MutableGraph& graph) {
  fuse_additions(graph, [&](const pb::Value& sum, pb::Value addend) {
    // Autograd wraps the matmul in transposes that mostly cancel.
    bool transposed = false;
    while (const pb::Op* t = graph.solely_produced_by(addend, "aten::t")) {
      addend = t->arguments(0);
      transposed = !transposed;
    }
    pb::Op* matmul = graph.solely_produced_by(addend, "aten::mm");
    if (matmul == nullptr) return false;
    ir::Builder::replace_in_place(
        *matmul, ir::kAddMatmulOp,
        {sum, matmul->arguments(transposed ? 1 : 0), matmul->arguments(transposed ? 0 : 1),
         boolean_value(transposed), boolean_value(transposed), integer_value(0)});
    return true;
  });
}

void fuse_row_accumulation(ir::MutableGraph& graph) {
  fuse_additions(graph, [&](const pb::Value& sum, const pb::Value& addend) {
    if (!is_row_major_float(graph, sum)) return false;
    if (pb::Op* op = graph.solely_produced_by(addend, "aten::sum.dim_IntList")) {
      const pb::Value rows = op->arguments(0);
      const auto& dims = op->arguments(1).list().items();
      if (!is_float_or_half(graph, rows) || graph[rows].sizes_size() != 2 || dims.size() != 1 ||
          !is_literal(dims[0], 0)) {
        return false;
      }
      ir::Builder::replace_in_place(*op, ir::kAddAllRowsOp, {sum, rows});
      return true;
    }
    pb::Op* op = graph.solely_produced_by(addend, "aten::embedding_dense_backward");
    // Its last argument scales rows by their frequency.
    if (op == nullptr || op->arguments(4).boolean() ||
        !std::ranges::equal(graph[addend].sizes(), graph[sum].sizes())) {
      return false;
    }
    ir::Builder::replace_in_place(*op, ir::kAddToRowsOp,
                                  {sum, op->arguments(0), op->arguments(1), op->arguments(3)});
    return true;
  });
}

}  // namespace tugline
