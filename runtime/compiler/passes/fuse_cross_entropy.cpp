#include <map>

#include "runtime/base/text.h"
#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

/// The arguments of `aten::nll_loss_forward`. Its backward op has the gradient before them,
/// and the count of rows after them.
enum LikelihoodArgument : uint8_t { kScores, kTarget, kClassWeights, kReduction, kIgnored, kCount };

}  // namespace

void fuse_cross_entropy(ir::MutableGraph& graph) {
  // The backward op of each log-softmax, by the result of its forward op.
  std::map<int, pb::Op*> backward_ops;
  for (pb::Op& op : graph.ops()) {
    if (op.type() == "aten::_log_softmax_backward_data")
      backward_ops[op.arguments(1).variable()] = &op;
  }
  for (pb::Op& op : graph.ops()) {
    if (op.type() != "aten::nll_loss_forward" || op.arguments(kClassWeights).has_variable())
      continue;
    const pb::Value scores = op.arguments(kScores);
    const pb::Value target = op.arguments(kTarget);
    const pb::Op* softmax = graph.produced_by(scores, "aten::_log_softmax");
    if (softmax == nullptr) continue;
    const pb::Value& logits = softmax->arguments(0);
    const int64_t dim = softmax->arguments(1).integer();
    if (!is_float_or_half(graph, logits) || graph[logits].sizes_size() != 2 ||
        (dim != 1 && dim != -1) || graph[target].dtype() != "int64" ||
        !graph.is_unchanged(scores) || !graph.is_unchanged_from(graph.producer(scores), logits) ||
        !graph.is_unchanged_from(graph.producer(scores), target)) {
      continue;
    }

    pb::Op* backward = backward_ops[scores.variable()];
    const pb::Op* nll_backward =
        backward != nullptr
            ? graph.solely_produced_by(backward->arguments(0), "aten::nll_loss_backward")
            : nullptr;
    const bool has_pair = nll_backward != nullptr &&
                          graph.is_unchanged(nll_backward->arguments(0)) &&
                          graph.is_unchanged(backward->arguments(0)) &&
                          nll_backward->arguments(1 + kScores).variable() == scores.variable();
    if (graph.use_count(scores) != (has_pair ? 3 : 1)) continue;

    const pb::Value reduction = op.arguments(kReduction);
    const pb::Value ignored = op.arguments(kIgnored);
    const pb::Value scales = graph.builder().temporary("float32", {graph[logits].sizes(0), 2});
    ir::Builder::replace(op, ir::kCrossEntropyOp, {logits, target, reduction, ignored});
    *op.add_results() = scales;
    if (!has_pair) continue;
    ir::Builder::replace(
        *backward, cat(ir::kCrossEntropyOp, "_backward"),
        {nll_backward->arguments(0), logits, target, nll_backward->arguments(1 + kReduction),
         ignored, nll_backward->arguments(1 + kCount), scales});
  }
}

}  // namespace tugline
