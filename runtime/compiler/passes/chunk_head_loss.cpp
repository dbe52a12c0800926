#include <ATen/core/Reduction.h>

#include <algorithm>

#include "runtime/compiler/passes/head_pattern.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/compiler/passes/stage_passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

// Smaller logits take little memory, and the plain ops leave more freedom to the schedule.
constexpr int64_t kFewestChunkedClasses = 1024;
constexpr int64_t kFewestChunkedLogits = int64_t{1} << 18;

pb::Value value_or_none(int variable) {
  return variable < 0 ? pb::Value() : variable_value(variable);
}

pb::Value dtype_value(const std::string& dtype) {
  pb::Value value;
  value.set_dtype(dtype);
  return value;
}

/// Replaces a head, its loss and their gradients with one op. The op needs the loss's gradient, so
/// in training it runs in the backward pass, and what is computed from the loss follows it there.
class HeadRewriter {
 public:
  HeadRewriter(ir::MutableGraph& graph, HeadPattern head, bool on_gpu)
      : graph_(graph),
        head_(std::move(head)),
        on_gpu_(on_gpu),
        loss_(graph.op(head_.loss)),
        place_(trains() ? head_.loss_gradient : head_.loss) {}

  bool run() && {
    if (!is_worthwhile() || !find_followers()) return false;
    count_targets();
    for (const int index : seeds_) {
      pb::Op& seed = graph_.op(index);
      const pb::Value dtype = dtype_value(graph_[seed.results(0)].dtype());
      ir::Builder::replace(seed, "aten::new_ones",
                           {loss_.arguments(1), integers_value({}), dtype, {}, {}, {}});
    }
    const int rows = index_rows();
    ir::Builder builder = graph_.insert_before(place_);
    call_head(builder, rows);
    for (const int index : followers_) {
      const pb::Op& follower = graph_.op(index);
      pb::Op& moved = builder.call(follower.type(), {}) = follower;
      moved.set_role(pb::BACKWARD);
      moved.set_position(std::min(follower.position(), graph_.op(place_).position()));
      graph_.erase(index);
    }
    for (const int index : head_.ops) graph_.erase(index);
    return true;
  }

 private:
  bool trains() const { return head_.loss_gradient >= 0; }
  int64_t classes() const { return graph_[loss_.arguments(0)].sizes(1); }

  bool is_worthwhile() const {
    const pb::Variable& scores = graph_[loss_.arguments(0)];
    const bool may_grow = !graph_[head_.hidden].symbolic_sizes().empty();
    return classes() >= kFewestChunkedClasses &&
           (may_grow || element_count(scores) >= kFewestChunkedLogits);
  }

  /// Finds the ops that use the loss before its gradient is known. Fails if they cannot wait.
  bool find_followers() {
    if (!trains()) return true;
    std::set<int> late;
    if (loss_.results(0).has_variable()) late.insert(graph_[loss_.results(0)].storage());
    auto is_late = [&](int variable) { return late.contains(graph_[variable].storage()); };
    for (int i = head_.loss + 1; i < graph_.size(); ++i) {
      const pb::Op& op = graph_.op(i);
      if (std::ranges::none_of(variables_of(op), is_late)) continue;
      if (op.type() == "aten::ones_like" && graph_[op.results(0)].sizes().empty()) {
        seeds_.push_back(i);
        continue;
      }
      // The backward passes of later stages come first.
      if (i == place_ || (i > place_ && op.position() > graph_.op(place_).position())) return false;
      if (i > place_) continue;
      for (const auto& changed : {outputs_of(op), changes_of(op)}) {
        for (const int variable : changed) {
          const int storage = graph_[variable].storage();
          if (graph_[storage].kind() != pb::Variable::TEMPORARY) return false;
          late.insert(storage);
        }
      }
      auto can_wait = [&](int input) {
        return is_late(input) || graph_.is_unchanged_from(i, input);
      };
      if (!op.blocks().empty() || has_trait(op, ir::kPython) ||
          has_trait(op, ir::kTensorCollective) || !std::ranges::all_of(inputs_of(op), can_wait)) {
        return false;
      }
      followers_.push_back(i);
    }
    return true;
  }

  /// The loss's second result is known from the targets alone.
  void count_targets() {
    if (!loss_.results(1).has_variable()) return;
    ir::Builder builder = graph_.insert_before(head_.loss);
    const ir::Var flags = builder.temporary_like(graph_[loss_.arguments(1)]);
    builder.variable(flags).set_dtype("bool");
    builder.compute("aten::ne.Scalar", {loss_.arguments(1), loss_.arguments(4)}, flags);
    builder.compute("aten::sum", {flags, dtype_value(graph_[loss_.results(1)].dtype())},
                    loss_.results(1));
  }

  /// Puts the rows' indices through the views that the logits went through. Returns the result, or
  /// -1 if those keep all rows in order.
  int index_rows() {
    auto reshapes = [&](const HeadPattern::RowStep& step) {
      return has_trait(graph_.op(step.op), ir::kReshape);
    };
    if (std::ranges::all_of(head_.row_steps, reshapes)) return -1;
    auto indices_like = [&](int logits, int class_dim) {
      const ir::Var indices = graph_.builder().temporary_like(graph_[logits]);
      graph_.variable(indices).set_dtype("int64");
      graph_.variable(indices).set_sizes(class_dim, 1);
      return indices;
    };
    ir::Var rows =
        graph_.insert_before(head_.row_steps[0].op)
            .compute(ir::kRowIndicesOp, {ir::Var(head_.hidden)}, indices_like(head_.hidden, 1));
    for (const HeadPattern::RowStep& step : head_.row_steps) {
      const pb::Op& original = graph_.op(step.op);
      const ir::Var result = indices_like(original.results(0).variable(), step.class_dim);
      graph_.variable(result).set_storage(graph_[rows].storage());
      pb::Op& op = graph_.insert_before(step.op).call(
          reshapes(step) ? "aten::reshape" : original.type(), {}, {result});
      *op.mutable_arguments() = original.arguments();
      *op.mutable_arguments(0) = std::exchange(rows, result);
      if (reshapes(step))
        *op.mutable_arguments(1)->mutable_list()->mutable_items(step.class_dim) = integer_value(1);
    }
    return rows;
  }

  void call_head(ir::Builder& builder, int rows) {
    const int64_t width = graph_[head_.hidden].sizes(1);
    ir::Var weight = head_.weight.variable;
    if (head_.weight.is_transposed)
      weight = builder.compute("aten::t", {weight}, builder.view_of(weight, {classes(), width}));
    pb::Value gradient;
    pb::Value count;
    if (trains()) {
      const pb::Op& backward = graph_.op(head_.loss_gradient);
      gradient = backward.arguments(0);
      if (backward.arguments(4).integer() == at::Reduction::Mean) count = backward.arguments(6);
    }
    pb::Value wanted;
    int matmuls = 1;
    for (const int op : {head_.hidden_gradient, head_.weight_gradient, head_.bias_gradient}) {
      *wanted.mutable_list()->add_items() = boolean_value(op >= 0);
      if (op >= 0 && op != head_.bias_gradient) ++matmuls;
    }
    const ir::Var hidden_gradient = head_.hidden_gradient >= 0
                                        ? ir::Var(graph_.op(head_.hidden_gradient).results(0))
                                        : ir::Var(-1);
    const ir::Var weight_gradient = head_.transposes_weight_gradient
                                        ? precise_result(head_.weight_gradient, {width, classes()})
                                        : precise_result(head_.weight_gradient, {classes(), width});
    const ir::Var bias_gradient = precise_result(head_.bias_gradient, {classes()});
    const bool is_odd =
        on_gpu_ && graph_[weight].dtype().ends_with("16") && classes() % kMatmulAlignment != 0;
    const MatmulKernel kernel = is_odd ? MatmulKernel::kPadded : MatmulKernel::kBlas;

    pb::Op& op = builder.call(ir::kHeadLossOp,
                              {ir::Var(head_.hidden),
                               weight,
                               value_or_none(head_.bias),
                               loss_.arguments(1),
                               value_or_none(rows),
                               real_value(head_.scale),
                               real_value(head_.cap),
                               loss_.arguments(3),
                               loss_.arguments(4),
                               dtype_value(graph_[loss_.arguments(0)].dtype()),
                               gradient,
                               count,
                               wanted,
                               {},
                               boolean_value(head_.transposes_weight_gradient),
                               integer_value(static_cast<int>(kernel))},
                              {loss_.results(0), hidden_gradient, weight_gradient, bias_gradient});
    op.set_module(graph_.op(*head_.ops.begin()).module());
    op.set_flops(int64_t{2} * matmuls * element_count(graph_[loss_.arguments(0)]) * width);
    if (weight_gradient.index >= 0) deliver(head_.weight_gradient, weight_gradient);
    if (bias_gradient.index >= 0) deliver(head_.bias_gradient, bias_gradient);
  }

  /// Adds the variable for a gradient that the chunks sum, if `op` asks for it.
  ir::Var precise_result(int op, const std::vector<int64_t>& sizes) {
    if (op < 0) return -1;
    const pb::Variable& hidden = graph_[head_.hidden];
    const ir::Var sum =
        graph_.builder().temporary(hidden.dtype() == "float64" ? "float64" : "float32", sizes);
    graph_.variable(sum).set_device(hidden.device());
    return sum;
  }

  /// Has `value` take the place of what the op at `index` computed.
  void deliver(int index, ir::Var value) {
    const pb::Op& original = graph_.op(index);
    ir::Builder builder = graph_.insert_before(index);
    const ir::Var given = original.writes().empty() ? original.results(0) : original.arguments(0);
    const std::vector<int64_t> sizes(graph_[given].sizes().begin(), graph_[given].sizes().end());
    if (!std::ranges::equal(sizes, graph_[value].sizes()))
      value = builder.compute("aten::view", {value, integers_value(sizes)},
                              builder.view_of(value, sizes));
    if (!original.writes().empty()) {
      builder.call_in_place("aten::add_.Tensor", {given, value, integer_value(1)})
          .set_position(graph_.op(place_).position());
      return;
    }
    // It copies only if the dtype differs.
    const pb::Value no = boolean_value(false);
    builder.compute("aten::to.dtype", {value, dtype_value(graph_[given].dtype()), no, no, {}},
                    given);
    if (graph_[given].dtype() != graph_[value].dtype()) return;
    for (int i = 0; i < graph_.variables().size(); ++i) {
      if (graph_[i].storage() == given.index)
        graph_.variable(i).set_storage(graph_[value].storage());
    }
  }

  ir::MutableGraph& graph_;
  const HeadPattern head_;
  bool on_gpu_;
  const pb::Op& loss_;
  /// The op before which the new one goes.
  int place_;
  std::vector<int> followers_;
  /// The ops that make the first gradient, 1, and take only the dtype of the loss.
  std::vector<int> seeds_;
};

bool chunk_one_head(ir::MutableGraph& graph, bool on_gpu) {
  for (int i = 0; i < graph.size(); ++i) {
    if (!has_trait(graph.op(i), ir::kNllLoss)) continue;
    std::optional<HeadPattern> head = match_head(graph, i);
    if (head && HeadRewriter(graph, std::move(*head), on_gpu).run()) return true;
  }
  return false;
}

}  // namespace

void chunk_head_loss(Module& module) {
  for (size_t i = 0; i < module.programs().size(); ++i) {
    while (chunk_one_head(module.graphs()[i], !module.options().device.is_cpu())) module.commit();
  }
}

void accumulate_in_head(pb::Body& backward, const Variables& variables) {
  Ops& ops = *backward.mutable_ops();
  if (std::ranges::count(ops, ir::kHeadLossOp, &pb::Op::type) == 0) return;
  const ir::Graph graph(backward, variables);
  std::vector<bool> is_erased(ops.size());
  for (int i = 0; i < ops.size(); ++i) {
    if (!graph.accumulates_gradient(ops[i])) continue;
    const ir::Var term = ops[i].arguments(1);
    const int producer = graph.producer(term);
    if (producer < 0 || ops[producer].type() != ir::kHeadLossOp || graph.use_count(term) != 1 ||
        ir::Var(ops[producer].results(2)).index != term.index) {
      continue;
    }
    pb::Op& head = ops[producer];
    *head.mutable_arguments(ir::HeadLossArgument::kWeightSum) = ops[i].arguments(0);
    head.mutable_results(2)->Clear();
    head.add_writes(ops[i].arguments(0).variable());
    is_erased[i] = true;
  }
  erase_ops(ops, is_erased);
}

}  // namespace tugline
