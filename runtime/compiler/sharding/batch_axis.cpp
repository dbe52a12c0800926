#include "runtime/compiler/sharding/batch_axis.h"

#include <algorithm>

#include "runtime/compiler/sharding/split.h"

namespace tugline::sharding {
namespace {

using Place = BatchPlacement::Kind;

/// Row numbers stay what they are through these.
constexpr std::string_view kMoves =
    "_to_copy _unsafe_view alias clone detach expand permute slice squeeze t transpose unsqueeze "
    "view";

bool is_state(const pb::Program& program, int index) {
  return program.variables(program.variables(index).storage()).kind() == pb::Variable::STATE;
}

/// What an op makes, or else what it changes.
std::vector<int> results_of(const pb::Op& op) {
  const std::vector<int> outputs = outputs_of(op);
  return outputs.empty() ? changes_of(op) : outputs;
}

/// The ops that `is_root` picks, and those that they need of the ones that `may_join`.
template <class IsRoot, class MayJoin>
std::vector<bool> ops_behind(const pb::Program& program, std::set<int> storages,
                             const IsRoot& is_root, const MayJoin& may_join) {
  std::vector<bool> chosen(program.ops_size());
  for (int i = program.ops_size() - 1; i >= 0; --i) {
    const pb::Op& op = program.ops(i);
    const auto is_needed = [&](int v) { return storages.contains(program.variables(v).storage()); };
    chosen[i] = is_root(op) || (may_join(op) && (std::ranges::any_of(outputs_of(op), is_needed) ||
                                                 std::ranges::any_of(op.writes(), is_needed)));
    if (!chosen[i]) continue;
    for (const int input : inputs_of(op)) storages.insert(program.variables(input).storage());
  }
  return chosen;
}

std::vector<bool> live_ops(const pb::Program& program) {
  std::set<int> fetched;
  for (const int fetch : program.fetches()) fetched.insert(program.variables(fetch).storage());
  const auto is_seen = [&](const pb::Op& op) {
    return results_of(op).empty() || std::ranges::any_of(op.writes(), [&](int written) {
             const int storage = program.variables(written).storage();
             return program.variables(storage).kind() != pb::Variable::TEMPORARY;
           });
  };
  return ops_behind(program, std::move(fetched), is_seen, [](const pb::Op&) { return true; });
}

/// The top-level code also holds the loss, so of that only what leads to the buffer.
std::vector<bool> ops_of_statistics(const pb::Program& program) {
  std::set<std::string> modules;
  const auto writes_state = [&](const pb::Op& op) {
    return std::ranges::any_of(op.writes(), [&](int v) { return is_state(program, v); });
  };
  for (const pb::Op& op : program.ops()) {
    if (writes_state(op)) modules.insert(op.module());
  }
  const auto is_on_top = [](const pb::Op& op) { return op.module().empty(); };
  std::vector<bool> chosen = ops_behind(
      program, {}, [&](const pb::Op& op) { return is_on_top(op) && writes_state(op); }, is_on_top);
  for (int i = 0; i < program.ops_size(); ++i) {
    if (!is_on_top(program.ops(i))) chosen[i] = modules.contains(program.ops(i).module());
  }
  return chosen;
}

std::vector<bool> early_storages(const pb::Program& program, const BatchQuery& query) {
  std::vector<bool> is_early(program.variables_size(), true);
  const auto storage = [&](int index) { return program.variables(index).storage(); };
  for (const int weight : query.weights) is_early[storage(weight)] = false;
  for (const pb::Op& op : program.ops()) {
    const bool is_torchs = op.type().starts_with("aten::") || op.type() == "tugline::size";
    const bool is_late =
        !is_torchs || op.random_ordinal() != 0 || is_layer(op, program.variables());
    for (const int result : outputs_of(op)) {
      if (is_late) is_early[storage(result)] = false;
    }
    for (const int written : op.writes()) {
      if (is_late || is_state(program, written)) is_early[storage(written)] = false;
    }
  }
  // A write also reaches those who have read the memory before.
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (const pb::Op& op : program.ops()) {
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
  BatchFollower(const pb::Program& program, const BatchQuery& query, BatchAxis& axis)
      : program_(program), query_(query), axis_(axis) {}

  /// False if it has found more storages that the tail overwrites, and so must run again.
  bool run() {
    const size_t known = axis_.overwritten.size();
    axis_.is_in_tail.assign(program_.ops_size(), false);
    axis_.origins.assign(program_.ops_size(), -1);
    axis_.is_local.assign(program_.variables_size(), false);
    axis_.placements.assign(program_.variables_size(), {});
    for (const auto& [feed, along] : query_.feeds) placement(feed) = {Place::kSharded, along};
    for (index_ = 0; index_ < program_.ops_size(); ++index_) {
      if (axis_.is_live[index_]) visit(program_.ops(index_));
    }
    return axis_.overwritten.size() == known;
  }

 private:
  /// By variable. None if the op needs the whole batch.
  using Placed = std::optional<std::map<int, BatchPlacement>>;

  void visit(const pb::Op& op) {
    const std::vector<int> inputs = inputs_of(op);
    const auto joined = std::ranges::find_if(inputs, [&](int input) {
      return is(input, Place::kPartial) || is(input, Place::kTail) || is(input, Place::kOpaque);
    });
    if (holds_for_each_part(op)) return;
    // As where a gradient begins that the forward pass takes itself.
    const bool reads_only_type = is_among(plain_name(op), "ones_like zeros_like") &&
                                 is(inputs[0], Place::kPartial) &&
                                 variable(inputs[0]).sizes().empty();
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
          (placement(result).kind != found.kind || placement(result).along != found.along))
        return join_tail(op, index_);
      placement(result) = found;
      if (is_local) axis_.is_local[storage(result)] = true;
    }
    for (const int written : op.writes()) {
      const int memory = storage(written);
      if (is_state(program_, written)) axis_.is_local[memory] = true;
      if (read_by_tail_.contains(memory) && !axis_.is_early[memory])
        axis_.overwritten.insert(memory);
    }
  }

  void join_tail(const pb::Op& op, int origin) {
    axis_.is_in_tail[index_] = true;
    axis_.origins[index_] = origin;
    for (const int input : inputs_of(op)) read_by_tail_.insert(storage(input));
    for (const int written : op.writes()) {
      if (!is(storage(written), Place::kTail)) axis_.overwritten.insert(storage(written));
    }
    for (const int output : outputs_of(op))
      placement(output) = {.kind = Place::kTail, .origin = origin};
  }

  /// A guard that all rows are so, or that none is.
  bool holds_for_each_part(const pb::Op& op) const {
    if (op.type() != "tugline::guard") return false;
    const int checked = op.arguments(0).variable();
    if (!is(checked, Place::kPartial) || variable(checked).dtype() != "bool" ||
        axis_.overwritten.contains(storage(checked)) || query_.differing.contains(index_)) {
      return false;
    }
    const Axes::Reduction reduction = axis_.placements[checked].reduction;
    const std::string& expected = variable(op.arguments(1).variable()).data();
    return std::ranges::all_of(expected, [&](char flag) {
      return reduction == (flag != 0 ? Axes::Reduction::kMin : Axes::Reduction::kMax);
    });
  }

  Placed place(const pb::Op& op) {
    const std::vector<int> inputs = inputs_of(op);
    const auto any_is = [&](Place kind) {
      return std::ranges::any_of(inputs, [&](int input) { return is(input, kind); });
    };
    const bool is_resized = query_.resized.contains(index_) || any_is(Place::kSize);
    if (op.type() == "tugline::size") {
      const bool counts_rows = !is(inputs[0], Place::kReplicated) &&
                               placement(inputs[0]).along.dim == op.arguments(1).integer();
      return all_as(op, {counts_rows ? Place::kSize : Place::kReplicated});
    }
    if (plain_name(op) == "arange" && is_resized) return row_numbers(op);
    if (plain_name(op).starts_with("_embedding_bag") && any_is(Place::kRowNumbers)) return bags(op);

    std::optional<Axes> axes = axes_of(without_underscore(op), program_.variables());
    const Axes::Kind kind = axes ? axes->kind : Axes::Kind::kPlain;
    const bool has_rows = any_is(Place::kSharded) || any_is(Place::kRowNumbers);
    const bool tiles = kind == Axes::Kind::kExpand || kind == Axes::Kind::kRepeat;
    if (kind == Axes::Kind::kFill || (tiles && !has_rows)) return filled(op, kind);
    if (!has_rows) {
      if (!is_resized) return all_as(op, {});
      const auto is_number = [&](int v) {
        return variable(v).sizes().empty() && axis_.is_early[storage(v)];
      };
      const bool is_arithmetic = any_is(Place::kSize) && !outputs_of(op).empty() &&
                                 std::ranges::all_of(variables_of(op), is_number);
      return is_arithmetic ? all_as(op, {Place::kSize}) : std::nullopt;
    }
    if (!axes) return any_is(Place::kRowNumbers) || any_is(Place::kSize) ? Placed() : probed(op);

    const bool moves_numbers =
        is(inputs[0], Place::kRowNumbers) && is_among(plain_name(op), kMoves);
    if (any_is(Place::kRowNumbers) && !moves_numbers && !pair_with_rows(op, *axes)) return {};
    Placed placed = through(op, *axes, is_resized);
    if (!placed || !moves_numbers) return placed;
    for (auto& [result, found] : *placed) {
      found.kind = Place::kRowNumbers;
      found.step = placement(inputs[0]).step;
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
    const BatchDim along = placement(lead.variable).along;
    const int label = lead.labels[along.dim];
    if (axes.kind == Axes::Kind::kView) return view(lead.variable, axes.outputs[0].variable);
    if (axes.kind == Axes::Kind::kRepeat) return repeat(lead.variable, axes.outputs[0].variable);
    if (axes.kind == Axes::Kind::kCut && label == kWhole) return cut(op, axes);
    if (is_resized && axes.kind != Axes::Kind::kExpand && axes.kind != Axes::Kind::kBatched)
      return {};
    if (label == kWhole && plain_name(op) == "cat") return concatenation(axes, along.dim);

    const bool is_summed = label == kSummed && axes.kind == Axes::Kind::kProduct;
    if (label < 0 && axes.reduction == Axes::Reduction::kNone) return {};
    if (label < 0 && axes.kind == Axes::Kind::kProduct) return {};
    if (!std::ranges::all_of(axes.inputs, [&](auto& x) { return lines_up(x, lead, label); }))
      return {};
    if (label < 0 || is_summed) return partial(op, axes);

    Placed placed = all_as(op, {.kind = Place::kOpaque, .origin = index_});
    for (const Operand& output : axes.outputs) {
      if (output.dim_of(label) < 0) return {};
      (*placed)[output.variable] = {Place::kSharded, {output.dim_of(label), along.repeats}};
    }
    return placed;
  }

  /// Whether it has the rows where `lead` has them, or else is the same for all of them.
  bool lines_up(const Operand& input, const Operand& lead, int label) const {
    const BatchDim along = axis_.placements[lead.variable].along;
    const int rank = static_cast<int>(input.labels.size());
    int dim = input.dim_of(label);
    if (label < 0) {
      // The tensors of a reduction broadcast, but a likelihood's scores have the classes too.
      const bool has_classes = plain_name(program_.ops(index_)).starts_with("nll_loss");
      const int extra = rank - static_cast<int>(lead.labels.size());
      if (has_classes && lead.argument == 0 && along.dim == 1) return false;
      dim = has_classes && along.dim == 0 ? 0 : along.dim + extra;
      if (dim >= 0 && input.labels[dim] == kRepeated) dim = -1;
    }
    if (dim < 0) return !has_rows(input.variable);
    return has_rows(input.variable) &&
           axis_.placements[input.variable].along == BatchDim{dim, along.repeats};
  }

  Placed partial(const pb::Op& op, const Axes& axes) const {
    using enum Axes::Reduction;
    const int result = axes.outputs[0].variable;
    // Only the micro-batch that holds an extreme would have to get its gradient.
    const bool is_extreme = axes.reduction == kMax || axes.reduction == kMin;
    if (axes.reduction == kNone || (is_extreme && query_.differentiable.contains(result)))
      return {};
    if (axes.reduction == kMean && plain_name(op).starts_with("nll_loss")) {
      // The micro-batches must be told how many targets count.
      const auto is_early = [&](int input) { return axis_.is_early[storage(input)]; };
      const std::vector<int> inputs = inputs_of(op);
      if (!std::all_of(inputs.begin() + 1, inputs.end(), is_early)) return {};
    }
    Placed placed = all_as(op, {.kind = Place::kOpaque, .origin = index_});
    (*placed)[result] = {.kind = Place::kPartial, .reduction = axes.reduction, .origin = index_};
    return placed;
  }

  Placed view(int input, int result) const {
    const auto shape = [&](int index) {
      Shape sizes;
      for (const int64_t size : variable(index).sizes()) sizes.push_back({size});
      return sizes;
    };
    if (element_count(variable(input)) == 0) return {};
    return sharded(result, viewed(split_of(input), shape(input), shape(result)));
  }

  Placed repeat(int input, int result) const {
    const BatchDim before = axis_.placements[input].along;
    const int dim = before.dim + variable(result).sizes_size() - variable(input).sizes_size();
    const int64_t times = variable(result).sizes(dim) / variable(input).sizes(before.dim);
    return {{{result, {Place::kSharded, {dim, before.repeats * times}}}}};
  }

  /// Along the batch, as when two batches that were stacked are parted again.
  Placed cut(const pb::Op& op, const Axes& axes) const {
    const std::vector<Range> ranges = ranges_taken(op, axes, program_.variables());
    Placed placed(std::in_place);
    for (size_t i = 0; i < ranges.size(); ++i) {
      const Placed part =
          sharded(axes.outputs[i].variable, cut_to(split_of(axes.inputs[0].variable), ranges[i]));
      if (!part) return {};
      placed->insert(part->begin(), part->end());
    }
    return ranges.empty() ? std::nullopt : placed;
  }

  Placed concatenation(const Axes& axes, int dim) const {
    int64_t repeats = 0;
    std::set<int64_t> periods;
    for (const Operand& input : axes.inputs) {
      if (!is(input.variable, Place::kSharded) || split_of(input.variable).dim != dim) return {};
      repeats += split_of(input.variable).repeats.factor;
      periods.insert(split_of(input.variable).period());
    }
    if (periods.size() > 1) return {};
    return {{{axes.outputs[0].variable, {Place::kSharded, {dim, repeats}}}}};
  }

  /// What is the same along a dimension has the rows there if a micro-batch makes less of it.
  Placed filled(const pb::Op& op, Axes::Kind kind) const {
    const int result = outputs_of(op).at(0);
    const auto& sizes = variable(result).sizes();
    const auto is_uniform = [&](int dim) {
      if (kind == Axes::Kind::kFill) return true;
      const auto& before = variable(op.arguments(0).variable()).sizes();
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
        return all_as(op, {Place::kSharded, {dim}});
    }
    return all_as(op, {});
  }

  Placed row_numbers(const pb::Op& op) const {
    const bool has_start = op.type() != "aten::arange";
    const bool has_step = op.type() == "aten::arange.start_step";
    if (has_start && !is_literal(op.arguments(0), 0)) return {};
    if (variable(outputs_of(op).at(0)).sizes(0) % query_.rows != 0) return {};
    return all_as(op,
                  {.kind = Place::kRowNumbers, .step = has_step ? op.arguments(2).integer() : 1});
  }

  /// In `x[arange(rows), ...]`, gives the dimension of `x` the label of its index.
  bool pair_with_rows(const pb::Op& op, Axes& axes) const {
    if (!is_among(plain_name(op), "index index_put _index_put_impl")) return false;
    Operand& source = axes.inputs[0];
    for (const Operand& index : axes.inputs) {
      const BatchPlacement& numbers = axis_.placements[index.variable];
      if (numbers.kind != Place::kRowNumbers) continue;
      const bool pairs = index.argument == 1 && numbers.step == 1 && numbers.along.repeats == 1 &&
                         is(source.variable, Place::kSharded) &&
                         axis_.placements[source.variable].along == BatchDim{index.item} &&
                         variable(source.variable).sizes(index.item) ==
                             variable(index.variable).sizes(numbers.along.dim);
      if (!pairs) return false;
      source.labels[index.item] = index.labels[numbers.along.dim];
    }
    if (plain_name(op) != "index") axes.outputs[0].labels = source.labels;
    return true;
  }

  /// Bags of one length, as torch makes them from a matrix of indices.
  Placed bags(const pb::Op& op) const {
    constexpr int kScalesByFrequency = 3;
    constexpr int kWeights = 6;
    const int indices = op.arguments(1).variable();
    const int offsets = op.arguments(2).variable();
    const auto has_rows_in_order = [&](int index) {
      return is(index, Place::kSharded) && axis_.placements[index].along == BatchDim{};
    };
    const pb::Value& weights = op.arguments(kWeights);
    if (!is(op.arguments(0).variable(), Place::kReplicated) || !has_rows_in_order(indices) ||
        op.arguments(kScalesByFrequency).boolean() ||
        (weights.has_variable() && !has_rows_in_order(weights.variable())) ||
        axis_.placements[offsets].step * variable(offsets).sizes(0) != variable(indices).sizes(0)) {
      return {};
    }
    Placed placed = all_as(op, {.kind = Place::kOpaque, .origin = index_});
    (*placed)[outputs_of(op).at(0)] = {Place::kSharded};
    return placed;
  }

  Placed probed(const pb::Op& op) const {
    BatchDims dims;
    Split lead;
    for (const int input : inputs_of(op)) {
      if (!has_rows(input)) continue;
      dims[input] = axis_.placements[input].along;
      lead = split_of(input);
    }
    if (!std::ranges::all_of(op.writes(), [&](int v) { return has_rows(v); })) return {};
    Placed placed(std::in_place);
    for (const int output : outputs_of(op)) {
      const auto known = query_.micro_batch_sizes.find(output);
      const auto& sizes = variable(output).sizes();
      if (known == query_.micro_batch_sizes.end() || std::ssize(known->second) != sizes.size())
        return {};
      const auto dim =
          static_cast<int>(std::ranges::mismatch(sizes, known->second).in1 - sizes.begin());
      if (dim == sizes.size()) {
        // A callback's context is one byte.
        const bool is_context = sizes.empty() && variable(output).dtype() == "uint8";
        if (!is_context && element_count(variable(output)) > 0) return {};
        (*placed)[output] = {.kind = Place::kOpaque, .origin = index_};
        continue;
      }
      const bool is_like_lead = sizes[dim] == lead.period() * lead.repeats.factor;
      dims[output] = {dim, is_like_lead ? lead.repeats.factor : 1};
      (*placed)[output] = {Place::kSharded, dims[output]};
    }
    const bool has_results = !placed->empty() || !op.writes().empty();
    // Statistics are taken apart anyway, and an op without results only checks its arguments.
    if (axis_.keeps_statistics[index_] && !op.writes().empty()) return {};
    if (!has_results) return op.type().starts_with("aten::") ? placed : std::nullopt;
    return agrees_with_micro_batch(*placed) && query_.probe(index_, dims) ? placed : std::nullopt;
  }

  /// As if the micro-batch were the whole batch.
  Placed by_itself(const pb::Op& op) {
    Placed placed(std::in_place);
    for (const int output : outputs_of(op)) {
      (*placed)[output] = {};
      for (const int input : inputs_of(op)) {
        if (is(input, Place::kSharded) &&
            std::ranges::equal(variable(input).sizes(), variable(output).sizes())) {
          (*placed)[output] = placement(input);
        }
      }
      if (placed->at(output).kind == Place::kReplicated) axis_.is_local[storage(output)] = true;
    }
    return placed;
  }

  bool agrees_with_micro_batch(const std::map<int, BatchPlacement>& placed) const {
    return std::ranges::all_of(placed, [&](const auto& entry) {
      const auto& [result, found] = entry;
      const auto known = query_.micro_batch_sizes.find(result);
      if (known == query_.micro_batch_sizes.end() || found.kind == Place::kOpaque) return true;
      std::vector<int64_t> sizes(variable(result).sizes().begin(), variable(result).sizes().end());
      if (found.kind == Place::kSharded || found.kind == Place::kRowNumbers) {
        int64_t& size = sizes[found.along.dim];
        if (size % (query_.rows * found.along.repeats) != 0) return false;
        size = size / query_.rows * query_.micro_batch_rows;
      }
      // `squeeze()` leaves nothing of a single row.
      return sizes == known->second || (sizes == std::vector<int64_t>{1} && known->second.empty());
    });
  }

  /// `x.squeeze_()` has the axes of `x.squeeze()`.
  static pb::Op without_underscore(pb::Op op) {
    if (op.writes().empty() || !is_among(plain_name(op), kMoves)) return op;
    op.mutable_type()->erase(op.type().rfind('_', op.type().find('.')), 1);
    // Only the form that makes a view has overloads.
    if (op.type() == "aten::transpose") op.set_type("aten::transpose.int");
    op.clear_writes();
    return op;
  }

  Placed sharded(int result, const std::optional<Split>& split) const {
    if (!split || split->period() % query_.rows != 0) return {};
    return {{{result, {Place::kSharded, {split->dim, split->repeats.factor}}}}};
  }

  Split split_of(int index) const {
    const auto [dim, repeats] = axis_.placements[index].along;
    return {dim, {repeats}, {variable(index).sizes(dim) / repeats}};
  }

  Placed all_as(const pb::Op& op, const BatchPlacement& found) const {
    Placed placed(std::in_place);
    for (const int output : outputs_of(op)) (*placed)[output] = found;
    for (const int written : op.writes()) placed->try_emplace(written, axis_.placements[written]);
    return placed;
  }

  static bool has_partial(const std::map<int, BatchPlacement>& placed) {
    return std::ranges::any_of(placed,
                               [](auto& each) { return each.second.kind == Place::kPartial; });
  }

  bool is(int index, Place kind) const { return axis_.placements[index].kind == kind; }
  bool has_rows(int index) const {
    return is(index, Place::kSharded) || is(index, Place::kRowNumbers);
  }
  BatchPlacement& placement(int index) { return axis_.placements[index]; }
  const pb::Variable& variable(int index) const { return program_.variables(index); }
  int storage(int index) const { return variable(index).storage(); }

  const pb::Program& program_;
  const BatchQuery& query_;
  BatchAxis& axis_;
  std::set<int> read_by_tail_;
  std::set<int> defined_;
  int index_ = 0;
};

}  // namespace

bool is_layer(const pb::Op& op, const Variables& variables) {
  const std::optional<Axes> axes = axes_of(op, variables);
  const std::string_view name = plain_name(op);
  using enum Axes::Kind;
  return name.find("attention") != std::string_view::npos || name.starts_with("_embedding_bag") ||
         (axes && name != "squeeze" &&
          (axes->kind == kProduct || axes->kind == kLookup || axes->kind == kBatched));
}

BatchAxis follow_batch_axis(const pb::Program& program, const BatchQuery& query) {
  BatchAxis axis;
  axis.is_live = live_ops(program);
  axis.keeps_statistics = ops_of_statistics(program);
  axis.is_early = early_storages(program, query);
  while (!BatchFollower(program, query, axis).run()) {
  }
  return axis;
}

}  // namespace tugline::sharding
