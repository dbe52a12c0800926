#include <map>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/writing.h"
#include "runtime/ir/sources.h"

namespace tugline {
namespace {

/// The arguments of `aten::nll_loss_forward`. Its backward op has the gradient in front, and the
/// count of rows behind.
enum LikelihoodArgument : uint8_t { kScores, kTarget, kClassWeights, kReduction, kIgnored, kCount };

}  // namespace

void fuse_cross_entropy(pb::Program& program) {
  const Sources sources(program);
  // By the variable of the log-softmax.
  std::map<int, pb::Op*> backward_ops;
  for (pb::Op& op : *program.mutable_ops()) {
    if (op.type() == "aten::_log_softmax_backward_data")
      backward_ops[op.arguments(1).variable()] = &op;
  }
  for (pb::Op& op : *program.mutable_ops()) {
    if (op.type() != "aten::nll_loss_forward" || op.arguments(kClassWeights).has_variable())
      continue;
    const pb::Value scores = op.arguments(kScores);
    const pb::Value target = op.arguments(kTarget);
    const pb::Op* softmax = sources.source(scores, "aten::_log_softmax");
    if (softmax == nullptr) continue;
    const pb::Value& logits = softmax->arguments(0);
    const int64_t dim = softmax->arguments(1).integer();
    if (!sources.is_float(logits) || sources[logits].sizes_size() != 2 || (dim != 1 && dim != -1) ||
        sources[target].dtype() != "int64" || !sources.is_steady(scores) ||
        !sources.is_steady_from(sources.maker(scores), logits) ||
        !sources.is_steady_from(sources.maker(scores), target)) {
      continue;
    }

    pb::Op* backward = backward_ops[scores.variable()];
    const pb::Op* start =
        backward != nullptr ? sources.sole_source(backward->arguments(0), "aten::nll_loss_backward")
                            : nullptr;
    const bool has_pair = start != nullptr && sources.is_steady(start->arguments(0)) &&
                          sources.is_steady(backward->arguments(0)) &&
                          start->arguments(1 + kScores).variable() == scores.variable();
    if (sources.uses(scores) != (has_pair ? 3 : 1)) continue;

    const pb::Value reduction = op.arguments(kReduction);
    const pb::Value ignored = op.arguments(kIgnored);
    const pb::Value scales = add_float_variable(program, {sources[logits].sizes(0), 2});
    recast(op, "tugline::cross_entropy", {logits, target, reduction, ignored});
    *op.add_results() = scales;
    if (!has_pair) continue;
    recast(*backward, "tugline::cross_entropy_backward",
           {start->arguments(0), logits, target, start->arguments(1 + kReduction), ignored,
            start->arguments(1 + kCount), scales});
  }
}

}  // namespace tugline
