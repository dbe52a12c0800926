#include "runtime/compiler/sharding/batch_axis.h"

#include <algorithm>

namespace tugline::sharding {
namespace {

using ValueKind = BatchValue::Kind;

/// Row numbers are still row numbers after such an op.
bool only_moves(const pb::Op& op) { return has_trait(op, ir::kView) || has_trait(op, ir::kCopy); }

bool is_state(const ir::Graph& graph, int index) {
  return graph[graph[index].storage()].kind() == pb::Variable::STATE;
}

/// Returns what an op produces, or else what it changes.
std::vector<int> results_of(const pb::Op& op) {
  const std::vector<int> outputs = outputs_of(op);
  return outputs.empty() ? changes_of(op) : outputs;
}

std::vector<bool> live_ops(const ir::Graph& graph, std::vector<int> fetches) {
  const auto has_effect = [&](const pb::Op& op) {
    return results_of(op).empty() || std::ranges::any_of(op.writes(), [&](int written) {
             return graph[graph[written].storage()].kind() != pb::Variable::TEMPORARY;
           });
  };
  return graph.backward_slice(
      {.outputs = std::move(fetches), .is_root = has_effect, .includes_views = true});
}

/// Code outside all modules also holds the loss, so only its ops that lead to the buffer count.
std::vector<bool> ops_of_statistics(const ir::Graph& graph) {
  std::set<std::string> modules;
  const auto writes_state = [&](const pb::Op& op) {
    return std::ranges::any_of(op.writes(), [&](int v) { return is_state(graph, v); });
  };
  for (const pb::Op& op : graph.ops()) {
    if (writes_state(op)) modules.insert(op.module());
  }
  const auto is_on_top = [](const pb::Op& op) { return op.module().empty(); };
  std::vector<bool> chosen = graph.backward_slice(
      {.is_root = [&](const pb::Op& op) { return is_on_top(op) && writes_state(op); },
       .may_add = is_on_top,
       .includes_views = true});
  for (int i = 0; i < graph.size(); ++i) {
    if (!is_on_top(graph.op(i))) chosen[i] = modules.contains(graph.op(i).module());
  }
  return chosen;
}

std::vector<bool> early_storages(const ir::Graph& graph, const BatchQuery& query) {
  std::vector<bool> is_early(graph.variables().size(), true);
  const auto storage = [&](int index) { return graph[index].storage(); };
  for (const int weight : query.weights) is_early[storage(weight)] = false;
  for (const pb::Op& op : graph.ops()) {
    const bool is_torchs = op.type().starts_with("aten::") || op.type() == ir::kSizeOp;
    const bool is_late = !is_torchs || ir::is_random(op) || is_layer(op, graph.variables());
    for (const int result : outputs_of(op)) {
      if (is_late) is_early[storage(result)] = false;
    }
    for (const int written : op.writes()) {
      if (is_late || is_state(graph, written)) is_early[storage(written)] = false;
    }
  }
  // A write also affects the ops that have read the storage before, so this needs a fixed point.
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (const pb::Op& op : graph.ops()) {
      if (std::ranges::all_of(inputs_of(op), [&](int v) { return is_early[storage(v)]; })) continue;
      for (const int result : results_of(op)) {
        has_changed = has_changed || is_early[storage(result)];
        is_early[storage(result)] = false;
      }
    }
  }
  return is_early;
}

class BatchFollower {
 public:
  BatchFollower(const ir::Graph& graph, const BatchQuery& query, BatchAxis& axis)
      : graph_(graph), query_(query), axis_(axis) {}

  /// Returns false if it has found more storages that the tail overwrites, and so must run again.
  bool run() {
    const size_t known = axis_.overwritten.size();
    axis_.is_in_tail.assign(graph_.size(), false);
    axis_.origins.assign(graph_.size(), -1);
    axis_.is_local.assign(graph_.variables().size(), false);
    axis_.values.assign(graph_.variables().size(), {});
    for (const auto& [feed, given] : query_.feeds) axis_.values[feed] = {given};
    for (index_ = 0; index_ < graph_.size(); ++index_) {
      if (axis_.is_live[index_]) visit(graph_.op(index_));
    }
    return axis_.overwritten.size() == known;
  }

 private:
  /// The values of an op's results, or nothing if the op needs the whole batch.
  using Placed = std::optional<std::map<int, BatchValue>>;

  void visit(const pb::Op& op) {
    const std::vector<int> inputs = inputs_of(op);
    const auto joined = std::ranges::find_if(inputs, [&](int input) {
      return placement(input).is_partial() || is(input, ValueKind::kTail) ||
             is(input, ValueKind::kOpaque);
    });
    if (is_row_wise_guard(op)) return;
    // A gradient that the forward pass takes itself begins with such an op.
    const std::string_view name = ir::base_name(op.type());
    const bool reads_only_type = (name == "ones_like" || name == "zeros_like") &&
                                 placement(inputs[0]).is_partial() &&
                                 graph_[inputs[0]].sizes().empty();
    if (joined != inputs.end() && !reads_only_type) return join_tail(op, placement(*joined).origin);
    if (std::ranges::any_of(inputs, [&](int v) { return axis_.overwritten.contains(storage(v)); }))
      return join_tail(op, index_);

    Placed placed = query_.differing.contains(index_) ? std::nullopt : place(op);
    if (placed && !agrees_with_micro_batch(*placed)) placed.reset();
    const bool keeps_statistics = axis_.keeps_statistics[index_];
    if (keeps_statistics && (!placed || has_partial(*placed))) placed = by_itself(op);
    if (!placed) return join_tail(op, index_);

    const bool is_local =
        std::ranges::any_of(inputs, [&](int input) { return axis_.is_local[storage(input)]; });
    for (const auto& [result, found] : *placed) {
      // Both branches of a cond give a value to its results.
      const bool is_second = !defined_.insert(result).second && op.writes().empty();
      if (is_second &&
          (!is(result, found.kind) || !placement(result).has_layout_of(found.placement)))
        return join_tail(op, index_);
      axis_.values[result] = found;
      if (is_local) axis_.is_local[storage(result)] = true;
    }
    for (const int written : op.writes()) {
      const int memory = storage(written);
      if (is_state(graph_, written)) axis_.is_local[memory] = true;
      if (read_by_tail_.contains(memory) && !axis_.is_early[memory])
        axis_.overwritten.insert(memory);
    }
  }

  void join_tail(const pb::Op& op, int origin) {
    axis_.is_in_tail[index_] = true;
    axis_.origins[index_] = origin;
    for (const int input : inputs_of(op)) read_by_tail_.insert(storage(input));
    for (const int written : op.writes()) {
      if (!is(storage(written), ValueKind::kTail)) axis_.overwritten.insert(storage(written));
    }
    for (const int output : outputs_of(op))
      axis_.values[output] = {{.origin = origin}, ValueKind::kTail};
  }

  /// A guard that all rows meet a condition, or that none does, holds for each micro-batch.
  bool is_row_wise_guard(const pb::Op& op) const {
    if (op.type() != ir::kGuardOp) return false;
    const int checked = op.arguments(0).variable();
    if (!placement(checked).is_partial() || graph_[checked].dtype() != "bool" ||
        axis_.overwritten.contains(storage(checked)) || query_.differing.contains(index_)) {
      return false;
    }
    const ir::ReduceOp reduction = placement(checked).reduce;
    const std::string& expected = graph_[op.arguments(1).variable()].data();
    return std::ranges::all_of(expected, [&](char flag) {
      return reduction == (flag != 0 ? ir::ReduceOp::kMin : ir::ReduceOp::kMax);
    });
  }

  Placed place(const pb::Op& op) {
    const std::vector<int> inputs = inputs_of(op);
    const auto any_is = [&](ValueKind kind) {
      return std::ranges::any_of(inputs, [&](int input) { return is(input, kind); });
    };
    const bool is_resized = query_.resized.contains(index_) || any_is(ValueKind::kSize);
    if (op.type() == ir::kSizeOp) {
      const bool counts_rows =
          has_rows(inputs[0]) && placement(inputs[0]).dim == op.arguments(1).integer();
      return all_as(op, {.kind = counts_rows ? ValueKind::kSize : ValueKind::kTensor});
    }
    if (ir::base_name(op.type()) == "arange" && is_resized) return row_numbers(op);
    if (has_trait(op, ir::kEmbeddingBag) && any_is(ValueKind::kRowNumbers)) return bags(op);

    std::optional<Axes> axes = axes_of(without_underscore(op), graph_.variables());
    const Axes::Kind kind = axes ? axes->kind : Axes::Kind::kPlain;
    const bool reads_rows = std::ranges::any_of(inputs, [&](int v) { return has_rows(v); });
    const bool tiles = kind == Axes::Kind::kExpand || kind == Axes::Kind::kRepeat;
    if (kind == Axes::Kind::kFactory || (tiles && !reads_rows)) return filled(op, kind);
    if (!reads_rows) {
      if (!is_resized) return all_as(op, {});
      const auto is_number = [&](int v) {
        return graph_[v].sizes().empty() && axis_.is_early[storage(v)];
      };
      const bool is_arithmetic = any_is(ValueKind::kSize) && !outputs_of(op).empty() &&
                                 std::ranges::all_of(variables_of(op), is_number);
      return is_arithmetic ? all_as(op, {.kind = ValueKind::kSize}) : std::nullopt;
    }
    if (!axes)
      return any_is(ValueKind::kRowNumbers) || any_is(ValueKind::kSize) ? Placed() : probed(op);

    const bool moves_numbers = is(inputs[0], ValueKind::kRowNumbers) && only_moves(op);
    if (any_is(ValueKind::kRowNumbers) && !moves_numbers && !pair_with_rows(op, *axes)) return {};
    Placed placed = through(op, *axes, is_resized);
    if (!placed || !moves_numbers) return placed;
    for (auto& [result, found] : *placed) {
      found.kind = ValueKind::kRowNumbers;
      found.step = value(inputs[0]).step;
    }
    return placed;
  }

  Placed through(const pb::Op& op, const Axes& axes, bool is_resized) {
    for (const int input : inputs_of(op)) {
      if (has_rows(input) && std::ranges::count(axes.inputs, input, &Operand::variable) == 0)
        return {};
    }
    const Operand& lead =
        *std::ranges::find_if(axes.inputs, [&](const Operand& x) { return has_rows(x.variable); });
    const ir::Placement& along = placement(lead.variable);
    const int label = lead.labels[along.dim];
    if (axes.kind == Axes::Kind::kView) return view(lead.variable, axes.outputs[0].variable);
    if (axes.kind == Axes::Kind::kRepeat) return repeat(lead.variable, axes.outputs[0].variable);
    if (axes.kind == Axes::Kind::kSlice && label == kWhole) return slice(op, axes);
    if (is_resized && axes.kind != Axes::Kind::kExpand && axes.kind != Axes::Kind::kBatched)
      return {};
    if (label == kWhole && ir::base_name(op.type()) == "cat") return concatenation(axes, along.dim);

    const bool is_contracted = label == kContracted && axes.kind == Axes::Kind::kMatmul;
    if (label < 0 && axes.reduction == ir::ReduceOp::kNone) return {};
    if (label < 0 && axes.kind == Axes::Kind::kMatmul) return {};
    if (!std::ranges::all_of(axes.inputs, [&](auto& x) { return lines_up(x, lead, label); }))
      return {};
    if (label < 0 || is_contracted) return partial(op, axes);

    Placed placed = all_as(op, opaque());
    for (const Operand& output : axes.outputs) {
      if (output.dim_of(label) < 0) return {};
      (*placed)[output.variable] = {along.on(output.dim_of(label))};
    }
    return placed;
  }

  /// Whether the input has the rows where `lead` has them, or else is the same for all of them.
  bool lines_up(const Operand& input, const Operand& lead, int label) const {
    const ir::Placement& along = placement(lead.variable);
    const int rank = static_cast<int>(input.labels.size());
    int dim = input.dim_of(label);
    if (label < 0) {
      // The tensors of a reduction broadcast, but an NLL loss's scores have the classes too.
      const bool has_classes = has_trait(graph_.op(index_), ir::kNllLoss);
      const int extra = rank - static_cast<int>(lead.labels.size());
      if (has_classes && lead.argument == 0 && along.dim == 1) return false;
      dim = has_classes && along.dim == 0 ? 0 : along.dim + extra;
      if (dim >= 0 && input.labels[dim] == kBroadcast) dim = -1;
    }
    if (dim < 0) return !has_rows(input.variable);
    return placement(input.variable).has_layout_of(along.on(dim));
  }

  Placed partial(const pb::Op& op, const Axes& axes) const {
    using enum ir::ReduceOp;
    const int result = axes.outputs[0].variable;
    // Only the micro-batch that holds an extreme would have to get its gradient.
    const bool is_extreme = axes.reduction == kMax || axes.reduction == kMin;
    if (axes.reduction == kNone || (is_extreme && query_.differentiable.contains(result)))
      return {};
    if (axes.reduction == kMean && has_trait(op, ir::kNllLoss)) {
      // The micro-batches must be told how many targets count.
      const auto is_early = [&](int input) { return axis_.is_early[storage(input)]; };
      const std::vector<int> inputs = inputs_of(op);
      if (!std::all_of(inputs.begin() + 1, inputs.end(), is_early)) return {};
    }
    Placed placed = all_as(op, opaque());
    (*placed)[result] = {ir::Placement::partial(axes.reduction, index_)};
    return placed;
  }

  Placed view(int input, int result) const {
    if (element_count(graph_[input]) == 0) return {};
    return sharded(result,
                   after_view(with_block(input), graph_.shape(input), graph_.shape(result)));
  }

  Placed repeat(int input, int result) const {
    const ir::Placement& before = placement(input);
    const int dim = before.dim + graph_[result].sizes_size() - graph_[input].sizes_size();
    const int64_t times = graph_[result].sizes(dim) / graph_[input].sizes(before.dim);
    return {{{result, {ir::Placement::sharded(dim, before.repeats.factor * times)}}}};
  }

  /// Handles a slice along the batch axis, as when two stacked batches are separated again.
  Placed slice(const pb::Op& op, const Axes& axes) const {
    const std::vector<ir::Range> ranges = ranges_taken(op, axes, graph_.variables());
    Placed placed(std::in_place);
    for (size_t i = 0; i < ranges.size(); ++i) {
      const Placed part = sharded(axes.outputs[i].variable,
                                  after_slice(with_block(axes.inputs[0].variable), ranges[i]));
      if (!part) return {};
      placed->insert(part->begin(), part->end());
    }
    return ranges.empty() ? std::nullopt : placed;
  }

  Placed concatenation(const Axes& axes, int dim) const {
    int64_t repeats = 0;
    std::set<int64_t> periods;
    for (const Operand& input : axes.inputs) {
      if (!value(input.variable).is_sharded() || placement(input.variable).dim != dim) return {};
      repeats += placement(input.variable).repeats.factor;
      periods.insert(with_block(input.variable).period());
    }
    if (periods.size() > 1) return {};
    return {{{axes.outputs[0].variable, {ir::Placement::sharded(dim, repeats)}}}};
  }

  /// A result that is uniform along a dimension is sharded there, if a micro-batch makes it
  /// shorter.
  Placed filled(const pb::Op& op, Axes::Kind kind) const {
    const int result = outputs_of(op).at(0);
    const auto& sizes = graph_[result].sizes();
    const auto is_uniform = [&](int dim) {
      if (kind == Axes::Kind::kFactory) return true;
      const auto& before = graph_[op.arguments(0).variable()].sizes();
      const int own = dim - sizes.size() + before.size();
      return own < 0 || (sizes[dim] / std::max<int64_t>(before[own], 1)) % query_.rows == 0;
    };
    const auto known = query_.micro_batch_sizes.find(result);
    for (int dim = 0; dim < sizes.size(); ++dim) {
      // Inside one of torch's functions there may be no counterpart. Its results have one.
      const bool shrinks =
          known == query_.micro_batch_sizes.end()
              ? sizes[dim] == query_.rows
              : dim < std::ssize(known->second) && known->second[dim] != sizes[dim];
      if (shrinks && is_uniform(dim) && sizes[dim] % query_.rows == 0)
        return all_as(op, {ir::Placement::sharded(dim)});
    }
    return all_as(op, {});
  }

  Placed row_numbers(const pb::Op& op) const {
    const bool has_start = op.type() != "aten::arange";
    const bool has_step = op.type() == "aten::arange.start_step";
    if (has_start && !is_literal(op.arguments(0), 0)) return {};
    if (graph_[outputs_of(op).at(0)].sizes(0) % query_.rows != 0) return {};
    return all_as(op, {ir::Placement::sharded(0), ValueKind::kRowNumbers,
                       has_step ? op.arguments(2).integer() : 1});
  }

  /// In `x[arange(rows), ...]`, gives the dimension of `x` the label of its index.
  bool pair_with_rows(const pb::Op& op, Axes& axes) const {
    if (!has_trait(op, ir::kAdvancedIndexing)) return false;
    Operand& source = axes.inputs[0];
    for (const Operand& index : axes.inputs) {
      const BatchValue& numbers = value(index.variable);
      if (numbers.kind != ValueKind::kRowNumbers) continue;
      const bool pairs = index.argument == 1 && numbers.step == 1 &&
                         numbers.placement.repeats.factor == 1 &&
                         is_sharded_on(source.variable, index.item) &&
                         graph_[source.variable].sizes(index.item) ==
                             graph_[index.variable].sizes(numbers.placement.dim);
      if (!pairs) return false;
      source.labels[index.item] = index.labels[numbers.placement.dim];
    }
    if (ir::base_name(op.type()) != "index") axes.outputs[0].labels = source.labels;
    return true;
  }

  /// Handles bags of equal length, as torch makes them from a matrix of indices.
  Placed bags(const pb::Op& op) const {
    constexpr int kScalesByFrequency = 3;
    constexpr int kWeights = 6;
    const int indices = op.arguments(1).variable();
    const int offsets = op.arguments(2).variable();
    const pb::Value& weights = op.arguments(kWeights);
    if (!value(op.arguments(0).variable()).is_replicated() || !is_sharded_on(indices, 0) ||
        op.arguments(kScalesByFrequency).boolean() ||
        (weights.has_variable() && !is_sharded_on(weights.variable(), 0)) ||
        value(offsets).step * graph_[offsets].sizes(0) != graph_[indices].sizes(0)) {
      return {};
    }
    Placed placed = all_as(op, opaque());
    (*placed)[outputs_of(op).at(0)] = {ir::Placement::sharded(0)};
    return placed;
  }

  Placed probed(const pb::Op& op) const {
    Placements dims;
    ir::Placement lead;
    for (const int input : inputs_of(op)) {
      if (!has_rows(input)) continue;
      dims[input] = placement(input);
      lead = with_block(input);
    }
    if (!std::ranges::all_of(op.writes(), [&](int v) { return has_rows(v); })) return {};
    Placed placed(std::in_place);
    for (const int output : outputs_of(op)) {
      const auto known = query_.micro_batch_sizes.find(output);
      const auto& sizes = graph_[output].sizes();
      if (known == query_.micro_batch_sizes.end() || std::ssize(known->second) != sizes.size())
        return {};
      const auto dim =
          static_cast<int>(std::ranges::mismatch(sizes, known->second).in1 - sizes.begin());
      if (dim == sizes.size()) {
        // A callback's context is one byte.
        const bool is_context = sizes.empty() && graph_[output].dtype() == "uint8";
        if (!is_context && element_count(graph_[output]) > 0) return {};
        (*placed)[output] = opaque();
        continue;
      }
      const bool is_like_lead = sizes[dim] == lead.period() * lead.repeats.factor;
      dims[output] = ir::Placement::sharded(dim, is_like_lead ? lead.repeats.factor : 1);
      (*placed)[output] = {dims[output]};
    }
    const bool has_results = !placed->empty() || !op.writes().empty();
    // Statistics are per micro-batch anyway, and an op without results only checks its arguments.
    if (axis_.keeps_statistics[index_] && !op.writes().empty()) return {};
    if (!has_results) return op.type().starts_with("aten::") ? placed : std::nullopt;
    return agrees_with_micro_batch(*placed) && query_.probe(index_, dims) ? placed : std::nullopt;
  }

  /// Places the results as if the micro-batch were the whole batch.
  Placed by_itself(const pb::Op& op) {
    Placed placed(std::in_place);
    for (const int output : outputs_of(op)) {
      (*placed)[output] = {};
      for (const int input : inputs_of(op)) {
        if (value(input).is_sharded() &&
            std::ranges::equal(graph_[input].sizes(), graph_[output].sizes())) {
          (*placed)[output] = value(input);
        }
      }
      if (placed->at(output).is_replicated()) axis_.is_local[storage(output)] = true;
    }
    return placed;
  }

  bool agrees_with_micro_batch(const std::map<int, BatchValue>& placed) const {
    return std::ranges::all_of(placed, [&](const auto& entry) {
      const auto& [result, found] = entry;
      const auto known = query_.micro_batch_sizes.find(result);
      if (known == query_.micro_batch_sizes.end() || found.kind == ValueKind::kOpaque) return true;
      std::vector<int64_t> sizes(graph_[result].sizes().begin(), graph_[result].sizes().end());
      if (found.has_rows()) {
        int64_t& size = sizes[found.placement.dim];
        if (size % (query_.rows * found.placement.repeats.factor) != 0) return false;
        size = size / query_.rows * query_.micro_batch_rows;
      }
      // `squeeze()` drops the batch dimension of a single row.
      return sizes == known->second || (sizes == std::vector<int64_t>{1} && known->second.empty());
    });
  }

  /// `x.squeeze_()` has the axes of `x.squeeze()`.
  static pb::Op without_underscore(pb::Op op) {
    if (op.writes().empty() || !only_moves(op)) return op;
    op.mutable_type()->erase(op.type().rfind('_', op.type().find('.')), 1);
    // Only the form that makes a view has overloads.
    if (op.type() == "aten::transpose") op.set_type("aten::transpose.int");
    op.clear_writes();
    return op;
  }

  /// Refuses a block that the rows do not divide.
  Placed sharded(int result, const std::optional<ir::Placement>& found) const {
    if (!found || found->period() % query_.rows != 0) return {};
    return {{{result, {ir::Placement::sharded(found->dim, found->repeats.factor)}}}};
  }

  /// Returns the variable's placement, with the length of its block spelled out.
  ir::Placement with_block(int index) const {
    ir::Placement spelled = placement(index);
    spelled.blocks = {graph_[index].sizes(spelled.dim) / spelled.repeats.factor};
    return spelled;
  }

  Placed all_as(const pb::Op& op, const BatchValue& found) const {
    Placed placed(std::in_place);
    for (const int output : outputs_of(op)) (*placed)[output] = found;
    for (const int written : op.writes()) placed->try_emplace(written, value(written));
    return placed;
  }

  static bool has_partial(const std::map<int, BatchValue>& placed) {
    return std::ranges::any_of(placed,
                               [](auto& each) { return each.second.placement.is_partial(); });
  }

  BatchValue opaque() const { return {{.origin = index_}, ValueKind::kOpaque}; }
  bool is(int index, ValueKind kind) const { return value(index).kind == kind; }
  bool has_rows(int index) const { return value(index).has_rows(); }
  bool is_sharded_on(int index, int dim) const {
    return value(index).is_sharded() && placement(index).has_layout_of(ir::Placement::sharded(dim));
  }
  const BatchValue& value(int index) const { return axis_.values[index]; }
  const ir::Placement& placement(int index) const { return value(index).placement; }
  int storage(int index) const { return graph_[index].storage(); }

  const ir::Graph& graph_;
  const BatchQuery& query_;
  BatchAxis& axis_;
  std::set<int> read_by_tail_;
  std::set<int> defined_;
  int index_ = 0;
};

}  // namespace

bool is_layer(const pb::Op& op, const Variables& variables) {
  const std::optional<Axes> axes = axes_of(op, variables);
  using enum Axes::Kind;
  return has_trait(op, ir::kAttention) || has_trait(op, ir::kEmbeddingBag) ||
         (axes && ir::base_name(op.type()) != "squeeze" &&
          (axes->kind == kMatmul || axes->kind == kEmbedding || axes->kind == kBatched));
}

BatchAxis follow_batch_axis(const pb::Program& program, const BatchQuery& query) {
  const ir::Graph graph(program);
  BatchAxis axis;
  axis.is_live = live_ops(graph, {program.fetches().begin(), program.fetches().end()});
  axis.keeps_statistics = ops_of_statistics(graph);
  axis.is_early = early_storages(graph, query);
  while (!BatchFollower(graph, query, axis).run()) {
  }
  return axis;
}

}  // namespace tugline::sharding
