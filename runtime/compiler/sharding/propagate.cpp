#include <algorithm>
#include <numeric>

#include "runtime/base/text.h"
#include "runtime/compiler/sharding/plan.h"

namespace tugline::sharding {
namespace {

/// A product is taken for at most so many fused ones.
constexpr int64_t kMaxPieces = 8;

class Propagation {
 public:
  Propagation(const Graph& graph, std::map<int, Attempt>& attempts)
      : graph_(graph), attempts_(attempts) {
    splits_.resize(graph.program.variables_size());
  }

  Trial run() {
    for (op_ = 0; op_ < graph_.program.ops_size(); ++op_) visit();
    const auto& fetches = graph_.program.fetches();
    for (int i = 0; i < fetches.size() - graph_.cache_size; ++i) {
      if (splits_[fetches[i]])
        fail(*splits_[fetches[i]],
             "its result reaches the model's output with no second product to pair with");
    }
    for (auto& [first, region] : regions_) {
      std::ranges::sort(region.starts);
      for (const int start : region.starts) trial_.plan.units[start] = region.units;
      trial_.regions.push_back(std::move(region));
    }
    return std::move(trial_);
  }

 private:
  using Kind = Axes::Kind;

  void visit() {
    const std::vector<int> inputs = inputs_of(graph_.program.ops(op_));
    const std::optional<Axes>& axes = graph_.axes[op_];
    if (std::ranges::none_of(inputs, [&](int input) { return splits_[input].has_value(); })) {
      if (axes && (axes->kind == Kind::kProduct || axes->kind == Kind::kLookup)) begin(*axes);
      return;
    }
    if (axes && axes->inputs.empty()) return;
    for (const int input : inputs) {
      const bool is_labelled = axes && std::ranges::count(axes->inputs, input, &Operand::variable);
      if (splits_[input] && !is_labelled) needs_whole(*splits_[input]);
    }
    if (!axes) return;

    const Operand* lead = nullptr;
    bool is_blocked = false;
    for (const Operand& input : axes->inputs) {
      const std::optional<Split>& split = splits_[input.variable];
      if (!split) continue;
      if (input.labels[split->dim] < 0) {
        is_blocked = true;
        if (!rearrange(*axes, *split)) needs_whole(*split);
      } else if (lead == nullptr) {
        lead = &input;
      }
    }
    if (lead == nullptr || is_blocked || graph_.program.ops(op_).type() == "tugline::size") return;
    const Split split = *splits_[lead->variable];
    if (axes->kind == Kind::kLookup || !carry(*axes, lead->labels[split.dim], split, *lead)) {
      needs_whole(narrowest_split(*axes));
    }
  }

  /// Of splits that do not agree, the one to give up.
  const Split& narrowest_split(const Axes& axes) const {
    const Split* narrowest = nullptr;
    for (const Operand& input : axes.inputs) {
      const std::optional<Split>& split = splits_[input.variable];
      if (split && (narrowest == nullptr ||
                    graph_.width(split->start, kGiven) < graph_.width(narrowest->start, kGiven))) {
        narrowest = &*split;
      }
    }
    return *narrowest;
  }

  /// Splits a product by the features that its weight gives, or a table by its rows.
  void begin(const Axes& axes) {
    const Attempt& attempt = attempts_[op_];
    const bool is_lookup = axes.kind == Kind::kLookup;
    const Operand& weight = axes.inputs[is_lookup ? 0 : 1];
    const int label = is_lookup ? kSummed : kGiven;
    const int dim = weight.dim_of(label);
    const pb::Variable& variable = graph_.variable(weight.variable);
    if (attempt.kind == Attempt::Kind::kNone || element_count(variable) == 0) return;
    if (variable.dtype().find("float") == std::string::npos) return;

    std::vector<int64_t> pieces(attempt.cuts.begin(), attempt.cuts.end());
    pieces.push_back(variable.sizes(dim));
    std::adjacent_difference(pieces.begin(), pieces.end(), pieces.begin());
    const Split split = split_into(pieces, dim, op_);
    const std::optional<Source> source = graph_.source_of(weight.variable, split);
    if (!source || !graph_.is_weight(source->root)) return;

    first_of_[op_] = op_;
    regions_[op_] = {{op_}};
    carry(axes, label, split, weight);
    if (attempt.kind == Attempt::Kind::kGather) {
      splits_[axes.outputs[0].variable].reset();
      trial_.plan.steps.at(op_).ending = Step::Ending::kAllGather;
    }
  }

  /// Has the op work on a share of the dimensions with that label, which is `split` in `lead`.
  bool carry(const Axes& axes, int label, const Split& split, const Operand& lead) {
    const int64_t lead_size = graph_.variable(lead.variable).sizes(split.dim);
    // Only attention has one label on dimensions of two sizes: its heads, and their groups.
    const auto split_for = [&](const Operand& operand) -> std::optional<Split> {
      const int dim = operand.dim_of(label);
      if (dim < 0) return {};
      const int64_t size = graph_.variable(operand.variable).sizes(dim);
      if (size == lead_size) return split.on(dim);
      if (split.pieces != std::vector{lead_size} || size < 2) return {};
      return Split{dim, {}, {size}, split.start};
    };

    Step step{split.start};
    for (int i = 0; i < std::ssize(axes.inputs); ++i) {
      const Operand& input = axes.inputs[i];
      const std::optional<Split>& held = splits_[input.variable];
      if (!held && input.dim_of(label) < 0) continue;
      const std::optional<Split> wanted = split_for(input);
      if (!wanted || (held && (held->dim != wanted->dim || held->pieces != wanted->pieces))) {
        return false;
      }
      if (held) continue;
      std::optional<Source> source = graph_.source_of(input.variable, *wanted);
      // A slice is contiguous, and the result of a plain op has the layout of its inputs.
      if (source && axes.kind == Kind::kPlain && graph_.is_weight(source->root) &&
          !is_contiguous(graph_.variable(source->root))) {
        source.reset();
      }
      step.needs.push_back({i, *wanted, std::move(source)});
    }
    if (label == kSummed) {
      // A sum of products of two activations is no reason to communicate.
      if (step.needs.empty() || !step.needs[0].source) return false;
      if (!graph_.is_weight(step.needs[0].source->root)) return false;
      step.ending = Step::Ending::kAllReduce;
    } else {
      for (const int written : graph_.program.ops(op_).writes()) {
        if (!splits_[written]) return false;
      }
      if (!std::ranges::all_of(axes.outputs, [&](auto& o) { return split_for(o).has_value(); })) {
        return false;
      }
      for (const Operand& output : axes.outputs) {
        if (!splits_[output.variable]) set(output.variable, *split_for(output));
      }
    }

    for (const Operand& input : axes.inputs) {
      if (splits_[input.variable]) unite(split.start, splits_[input.variable]->start);
    }
    for (const Need& need : step.needs) {
      divide(need.split);
      if (!need.source) continue;
      divide(need.source->split);
      for (const Source::Link& link : need.source->links) divide(link.split);
    }
    trial_.plan.steps[op_] = std::move(step);
    return true;
  }

  /// Follows a split through an op that works along its dimension.
  bool rearrange(const Axes& axes, const Split& split) {
    const int input = axes.inputs[0].variable;
    const int64_t size = graph_.variable(input).sizes(split.dim);
    std::vector<std::optional<Split>> results;
    std::vector<Range> ranges;
    if (axes.kind == Kind::kView) {
      const Shape& after = graph_.shapes[axes.outputs[0].variable];
      results.push_back(viewed(split, graph_.shapes[input], after));
    } else if (axes.kind == Kind::kCut && split.repeats.is_fixed()) {
      ranges = ranges_taken(graph_.program.ops(op_), axes, graph_.program.variables());
      for (const Range& range : ranges) results.push_back(cut_to(split, range));
    } else if (axes.kind == Kind::kPick && size <= kMaxPieces) {
      for (int64_t i = 0; i < size; ++i) ranges.emplace_back(i, i + 1);
    }
    if (results.empty() || !std::ranges::all_of(results, &std::optional<Split>::has_value)) {
      suggest_cuts(split.start, ranges, size);
      return false;
    }
    for (size_t i = 0; i < results.size(); ++i) set(axes.outputs[i].variable, *results[i]);
    trial_.plan.steps[op_] = {split.start};
    return true;
  }

  /// Guesses that the product at `start` is several fused ones. The next trial checks that.
  void suggest_cuts(int start, const std::vector<Range>& ranges, int64_t size) {
    const int64_t width = graph_.width(start, kGiven);
    std::set<int64_t>& cuts = attempts_[start].cuts;
    for (const auto& [begin, end] : ranges) {
      for (const int64_t at : {begin, end}) {
        if (at == 0 || at == size || at * width % size != 0) continue;
        if (std::ssize(cuts) + 1 < kMaxPieces && cuts.insert(at * width / size).second) {
          trial_.has_new_cuts = true;
        }
      }
    }
  }

  void set(int variable, const Split& split) {
    divide(split);
    splits_[variable] = split;
  }

  void divide(const Split& split) {
    int64_t& units = region_of(split.start).units;
    for (const int64_t piece : split.pieces) units = std::gcd(units, piece);
  }

  void unite(int one, int other) {
    const int first = std::min(first_of_.at(one), first_of_.at(other));
    const int second = std::max(first_of_.at(one), first_of_.at(other));
    if (first == second) return;
    const Region merged = std::move(regions_.extract(second).mapped());
    Region& region = regions_.at(first);
    for (const int start : merged.starts) {
      first_of_[start] = first;
      region.starts.push_back(start);
    }
    region.units = std::gcd(region.units, merged.units);
    if (region.fault.empty()) region.fault = merged.fault;
  }

  void needs_whole(const Split& split) {
    const bool is_random = graph_.program.ops(op_).random_ordinal() != 0;
    fail(split, cat("its result reaches ", graph_.describe(op_),
                    is_random          ? ", which draws random numbers"
                    : graph_.axes[op_] ? ", which needs all of it"
                                       : ", for which there is no rule to split it"));
  }

  void fail(const Split& split, const std::string& fault) {
    if (Region& region = region_of(split.start); region.fault.empty()) region.fault = fault;
  }

  Region& region_of(int start) { return regions_.at(first_of_.at(start)); }

  const Graph& graph_;
  std::map<int, Attempt>& attempts_;
  Trial trial_;
  std::vector<std::optional<Split>>& splits_ = trial_.plan.splits;
  /// By their first starts, and for each start the first of its region.
  std::map<int, Region> regions_;
  std::map<int, int> first_of_;
  int op_ = 0;
};

}  // namespace

Trial try_splits(const Graph& graph, std::map<int, Attempt>& attempts) {
  return Propagation(graph, attempts).run();
}

}  // namespace tugline::sharding
