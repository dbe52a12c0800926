#include <optional>

#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/packed_matmul.h"

namespace tugline {
namespace {

// The arguments of `ir::kPackedMatmulOp`.
constexpr int kRows = 0, kActivation = 4, kSizes = 5, kAddend = 6, kAddendIsFirst = 7;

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
  const bool is_fusible = matmul != nullptr && !matmul->arguments(kAddend).has_variable() &&
                          graph.is_immutable(matmul->arguments(kRows));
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
    *matmul->mutable_arguments(kAddendIsFirst) = boolean_value(side == 1);
    return absorb(graph, op, side, kAddend, op.arguments(1 - side));
  }
}

void fuse_epilogue(ir::MutableGraph& graph, pb::Op& op) {
  if (op.type() == "aten::add.Tensor" && is_literal(op.arguments(2), 1)) return fuse_sum(graph, op);
  const pb::Op* matmul = op.arguments().empty() ? nullptr : fusible_matmul(graph, op.arguments(0));
  if (matmul == nullptr) return;
  if (has_trait(op, ir::kReshape)) return absorb(graph, op, 0, kSizes, op.arguments(1));
  const std::optional<Activation> activation = activation_of(op);
  if (activation && is_literal(matmul->arguments(kActivation), 0))
    absorb(graph, op, 0, kActivation, integer_value(static_cast<int64_t>(*activation)));
}

}  // namespace

void fuse_epilogues(ir::MutableGraph& graph) {
  for (pb::Op& op : graph.ops()) fuse_epilogue(graph, op);
}

}  // namespace tugline
