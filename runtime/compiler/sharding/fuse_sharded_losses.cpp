#include <map>

#include "runtime/base/text.h"
#include "runtime/compiler/sharding/rewrite_step.h"

namespace tugline::sharding {

void fuse_sharded_losses(ir::MutableGraph& graph) {
  const std::string softmax_backward = cat(ir::kShardedLogSoftmaxOp, "_backward");
  // The backward op of each log-softmax, by the result of its forward op.
  std::map<int, int> backward_ops;
  for (int i = 0; i < graph.size(); ++i) {
    if (graph.op(i).type() == softmax_backward)
      backward_ops[graph.op(i).arguments(1).variable()] = i;
  }
  for (pb::Op& loss : graph.ops()) {
    if (loss.type() != ir::kShardedNllLossOp) continue;
    const ir::Var scores = loss.arguments(0);
    const pb::Op* softmax = graph.produced_by(scores, ir::kShardedLogSoftmaxOp);
    if (softmax == nullptr) continue;
    const ir::Var logits = softmax->arguments(0);
    if (graph[logits].dtype() != graph[scores].dtype() || !graph.is_unchanged(scores) ||
        !graph.is_unchanged_from(graph.producer(scores), logits)) {
      continue;
    }
    const auto backward = backward_ops.find(scores);
    const ir::Var gradient =
        backward != backward_ops.end() ? graph.op(backward->second).arguments(0) : pb::Value();
    pb::Op* loss_backward = graph.solely_produced_by(gradient, cat(loss.type(), "_backward"));
    const bool has_pair = loss_backward != nullptr && graph.is_unchanged(gradient) &&
                          loss_backward->arguments(1).variable() == scores.index &&
                          loss_backward->arguments(2).variable() == loss.arguments(1).variable();
    if (graph.use_count(scores) != (has_pair ? 3 : 1)) continue;

    ir::Builder builder = graph.builder();
    const ir::Var scales = builder.temporary_like(graph[logits]);
    builder.variable(scales).set_sizes(1, 2);
    if (graph[logits].dtype() != "float64") builder.variable(scales).set_dtype("float32");
    graph.erase(graph.producer(scores));
    *loss.mutable_arguments(0) = logits;
    loss.mutable_arguments()->rbegin()->set_boolean(true);
    *loss.mutable_results(2) = scales;
    if (!has_pair) continue;
    *loss_backward->mutable_arguments(1) = logits;
    *loss_backward->mutable_arguments()->rbegin() = scales;
    *loss_backward->mutable_results(0) = graph.op(backward->second).results(0);
    graph.erase(backward->second);
  }
}

}  // namespace tugline::sharding
