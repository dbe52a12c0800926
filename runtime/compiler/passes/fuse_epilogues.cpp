#include <optional>

#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/packed_matmul.h"

namespace tugline {
namespace {

using Packed = ir::PackedMatmulArgument;

std::optional<Activation> activation_of(const pb::Op& op) {
  if (op.type() == "aten::relu") return Activation::kRelu;
  if (op.type() == "aten::silu") return Activation::kSilu;
  if (op.type() != "aten::gelu") return std::nullopt;
  return op.arguments(1).text() == "tanh" ? Activation::kTanhGelu : Activation::kGelu;
}

/// The packed matmul that produces `value` for one reader, if it has no addend yet and can move to
/// that reader's place.
pb::Op* fusible_matmul(ir::MutableGraph& graph, const pb::Value& value) {
  pb::Op* matmul = graph.solely_produced_by(value, ir::kPackedMatmulOp);
  const bool is_fusible = matmul != nullptr && !matmul->arguments(Packed::kAddend).has_variable() &&
                          graph.is_immutable(matmul->arguments(Packed::kRows));
  return is_fusible ? matmul : nullptr;
}

/// Replaces `op` with the matmul that produces its argument `operand`. The matmul does the work of
/// `op` by getting `value` for `argument`.
void absorb(ir::MutableGraph& graph, pb::Op& op, int operand, int argument,
            const pb::Value& value) {
  const int index = graph.producer(op.arguments(operand));
  pb::Op& matmul = graph.op(index);
  *matmul.mutable_arguments(argument) = value;
  op.set_type(matmul.type());
  op.set_module(matmul.module());
  op.set_source(matmul.source());
  op.mutable_arguments()->Swap(matmul.mutable_arguments());
  graph.erase(index);
}

void fuse_sum(ir::MutableGraph& graph, pb::Op& op) {
  for (const int side : {1, 0}) {
    pb::Op* matmul = fusible_matmul(graph, op.arguments(side));
    if (matmul == nullptr || !op.arguments(1 - side).has_variable()) continue;
    *matmul->mutable_arguments(Packed::kAddendIsFirst) = boolean_value(side == 1);
    return absorb(graph, op, side, Packed::kAddend, op.arguments(1 - side));
  }
}

bool are_equal(const pb::Value& a, const pb::Value& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

bool has_factor(const pb::Op& matmul) {
  return matmul.arguments(Packed::kFactorPanels).has_variable();
}

/// Fuses `activation(x @ gate) * (x @ up)`.
void fuse_gate(ir::MutableGraph& graph, pb::Op& op) {
  for (const int side : {0, 1}) {
    const pb::Op* gate = fusible_matmul(graph, op.arguments(side));
    const pb::Op* up = fusible_matmul(graph, op.arguments(1 - side));
    if (gate == nullptr || up == nullptr || has_factor(*gate) || has_factor(*up)) return;
    auto agree = [&](int index) { return are_equal(gate->arguments(index), up->arguments(index)); };
    if (!agree(Packed::kRows) || !agree(Packed::kLayout) || !agree(Packed::kSizes)) return;
    if (up->arguments(Packed::kBias).has_variable() ||
        !is_literal(up->arguments(Packed::kActivation), 0))
      continue;
    return absorb(graph, op, side, Packed::kFactorPanels, up->arguments(Packed::kPanels));
  }
}

/// The matmul takes rows of any number of dimensions, so it needs no view that flattens them.
void bypass_flattening(const ir::Graph& graph, pb::Op& matmul) {
  pb::Value& rows = *matmul.mutable_arguments(Packed::kRows);
  if (graph.producer(rows) < 0 || !graph.is_immutable(rows)) return;
  const pb::Op& view = graph.op(graph.producer(rows));
  if (!has_trait(view, ir::kReshape)) return;
  const pb::Variable& whole = graph[view.arguments(0)];
  const int64_t depth = graph[rows].sizes(1);
  const bool keeps_rows =
      whole.sizes_size() > 1 && *whole.sizes().rbegin() == depth &&
      (whole.symbolic_sizes().empty() || *whole.symbolic_sizes().rbegin() == std::to_string(depth));
  if (keeps_rows) rows = view.arguments(0);
}

void fuse_epilogue(ir::MutableGraph& graph, pb::Op& op) {
  if (op.type() == ir::kPackedMatmulOp) return bypass_flattening(graph, op);
  if (op.type() == "aten::add.Tensor" && is_literal(op.arguments(2), 1)) return fuse_sum(graph, op);
  if (op.type() == "aten::mul.Tensor") return fuse_gate(graph, op);
  const pb::Op* matmul = op.arguments().empty() ? nullptr : fusible_matmul(graph, op.arguments(0));
  if (matmul == nullptr) return;
  if (has_trait(op, ir::kReshape)) return absorb(graph, op, 0, Packed::kSizes, op.arguments(1));
  const std::optional<Activation> activation = activation_of(op);
  if (activation && !has_factor(*matmul) && is_literal(matmul->arguments(Packed::kActivation), 0))
    absorb(graph, op, 0, Packed::kActivation, integer_value(static_cast<int64_t>(*activation)));
}

}  // namespace

void fuse_epilogues(ir::MutableGraph& graph) {
  for (pb::Op& op : graph.ops()) fuse_epilogue(graph, op);
}

}  // namespace tugline
