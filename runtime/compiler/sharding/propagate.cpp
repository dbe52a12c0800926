#include <algorithm>
#include <numeric>

#include "runtime/base/text.h"
#include "runtime/compiler/sharding/plan.h"

namespace tugline::sharding {
namespace {

/// A matmul is treated as at most this many fused ones.
constexpr int64_t kMaxBlocks = 8;

class Propagation {
 public:
  Propagation(const Analysis& analysis, std::map<int, Strategy>& strategies)
      : analysis_(analysis), strategies_(strategies) {
    placements_.resize(graph_.variables().size());
  }

  Candidate run(int begin, bool stops_early) {
    for (op_ = begin; op_ < graph_.size() && !(stops_early && is_decided()); ++op_) visit();
    candidate_.end = op_;
    const auto& fetches = analysis_.program.fetches();
    for (int i = 0; i < fetches.size() - analysis_.cache_size; ++i) {
      if (is_sharded(fetches[i]))
        fail(placements_[fetches[i]],
             "its result reaches the model's output with no second matmul to pair with");
    }
    for (auto& [first, region] : regions_) {
      std::ranges::sort(region.origins);
      for (const int origin : region.origins) candidate_.plan.units[origin] = region.units;
      candidate_.regions.push_back(std::move(region));
    }
    return std::move(candidate_);
  }

 private:
  using Kind = Axes::Kind;

  bool is_decided() const {
    for (const auto& [first, region] : regions_) {
      if (!region.obstacle.empty()) return true;
      if (region.last_use >= op_) return false;
    }
    return !regions_.empty();
  }

  void visit() {
    const std::vector<int> inputs = inputs_of(graph_.op(op_));
    const std::optional<Axes>& axes = analysis_.axes[op_];
    if (std::ranges::none_of(inputs, [&](int input) { return is_sharded(input); })) {
      if (axes && (axes->kind == Kind::kMatmul || axes->kind == Kind::kEmbedding)) begin(*axes);
      return;
    }
    if (axes && axes->inputs.empty()) return;
    for (const int input : inputs) {
      const bool is_labelled = axes && std::ranges::count(axes->inputs, input, &Operand::variable);
      if (is_sharded(input) && !is_labelled) needs_whole(placements_[input]);
    }
    if (!axes) return;

    const Operand* lead = nullptr;
    bool is_blocked = false;
    for (const Operand& input : axes->inputs) {
      const ir::Placement& placement = placements_[input.variable];
      if (!placement.is_sharded()) continue;
      if (input.labels[placement.dim] < 0) {
        is_blocked = true;
        if (!rearrange(*axes, placement)) needs_whole(placement);
      } else if (lead == nullptr) {
        lead = &input;
      }
    }
    if (lead == nullptr || is_blocked || graph_.op(op_).type() == ir::kSizeOp) return;
    const ir::Placement placement = placements_[lead->variable];
    if (axes->kind == Kind::kEmbedding ||
        !carry(*axes, lead->labels[placement.dim], placement, *lead)) {
      needs_whole(narrowest_placement(*axes));
    }
  }

  /// Among sharded inputs that disagree, returns the placement to drop.
  const ir::Placement& narrowest_placement(const Axes& axes) const {
    const ir::Placement* narrowest = nullptr;
    for (const Operand& input : axes.inputs) {
      const ir::Placement& placement = placements_[input.variable];
      if (placement.is_sharded() &&
          (narrowest == nullptr || analysis_.width(placement.origin, kOutputFeatures) <
                                       analysis_.width(narrowest->origin, kOutputFeatures))) {
        narrowest = &placement;
      }
    }
    return *narrowest;
  }

  /// Shards a matmul by its output features, or an embedding by its rows.
  void begin(const Axes& axes) {
    const Strategy& strategy = strategies_[op_];
    const bool is_embedding = axes.kind == Kind::kEmbedding;
    const Operand& weight = axes.inputs[is_embedding ? 0 : 1];
    const int label = is_embedding ? kContracted : kOutputFeatures;
    const int dim = weight.dim_of(label);
    const pb::Variable& variable = graph_[weight.variable];
    if (strategy.kind == Strategy::Kind::kReplicate || element_count(variable) == 0) return;
    if (variable.dtype().find("float") == std::string::npos) return;

    std::vector<int64_t> blocks(strategy.boundaries.begin(), strategy.boundaries.end());
    blocks.push_back(variable.sizes(dim));
    std::adjacent_difference(blocks.begin(), blocks.end(), blocks.begin());
    const ir::Placement placement = ir::Placement::in_blocks(dim, blocks, op_);
    const std::optional<ShardSource> source = analysis_.source_of(weight.variable, placement);
    if (!source || !analysis_.is_weight(source->root)) return;

    first_of_[op_] = op_;
    regions_[op_] = {{op_}};
    carry(axes, label, placement, weight);
    if (strategy.kind == Strategy::Kind::kShardAndGather) {
      placements_[axes.outputs[0].variable] = {};
      candidate_.plan.ops.at(op_).collective = ShardedOp::Collective::kAllGather;
    }
  }

  /// Shards the op's dimensions with that label, as `placement` shards that of `lead`.
  bool carry(const Axes& axes, int label, const ir::Placement& placement, const Operand& lead) {
    const int64_t lead_size = graph_[lead.variable].sizes(placement.dim);
    // Only attention has one label on dimensions of two sizes: its heads, and their groups.
    const auto placement_for = [&](const Operand& operand) -> std::optional<ir::Placement> {
      const int dim = operand.dim_of(label);
      if (dim < 0) return {};
      const int64_t size = graph_[operand.variable].sizes(dim);
      if (size == lead_size) return placement.on(dim);
      if (placement.blocks != std::vector{lead_size} || size < 2) return {};
      return ir::Placement::in_blocks(dim, {size}, placement.origin);
    };

    ShardedOp planned{placement.origin};
    for (int i = 0; i < std::ssize(axes.inputs); ++i) {
      const Operand& input = axes.inputs[i];
      const ir::Placement& held = placements_[input.variable];
      if (!held.is_sharded() && input.dim_of(label) < 0) continue;
      const std::optional<ir::Placement> wanted = placement_for(input);
      if (!wanted ||
          (held.is_sharded() && (held.dim != wanted->dim || held.blocks != wanted->blocks))) {
        return false;
      }
      if (held.is_sharded()) continue;
      std::optional<ShardSource> source = analysis_.source_of(input.variable, *wanted);
      // A weight's shard is contiguous, and the result of a plain op has the layout of its inputs.
      if (source && axes.kind == Kind::kPlain && analysis_.is_weight(source->root) &&
          !is_contiguous(graph_[source->root])) {
        source.reset();
      }
      planned.inputs.push_back({i, *wanted, std::move(source)});
    }
    if (label == kContracted) {
      // A matmul of two activations is not worth an all-reduce.
      if (planned.inputs.empty() || !planned.inputs[0].source) return false;
      if (!analysis_.is_weight(planned.inputs[0].source->root)) return false;
      planned.collective = ShardedOp::Collective::kAllReduce;
    } else {
      for (const int written : graph_.op(op_).writes()) {
        const auto is_its_source = [&](const ShardedInput& sharded) {
          return sharded.source && sharded.source->root == written;
        };
        if (!is_sharded(written) && std::ranges::none_of(planned.inputs, is_its_source))
          return false;
      }
      if (!std::ranges::all_of(axes.outputs,
                               [&](auto& o) { return placement_for(o).has_value(); })) {
        return false;
      }
      for (const Operand& output : axes.outputs) {
        if (!is_sharded(output.variable)) set(output.variable, *placement_for(output));
      }
    }

    for (const Operand& input : axes.inputs) {
      if (is_sharded(input.variable)) unite(placement.origin, placements_[input.variable].origin);
    }
    divide(placement, analysis_.alignment(op_));
    for (const ShardedInput& sharded : planned.inputs) {
      divide(sharded.placement);
      if (!sharded.source) continue;
      divide(sharded.source->placement);
      for (const ShardSource::Link& link : sharded.source->links) divide(link.placement);
    }
    candidate_.plan.ops[op_] = std::move(planned);
    return true;
  }

  /// Propagates a placement through an op that works along the sharded dimension.
  bool rearrange(const Axes& axes, const ir::Placement& placement) {
    const int input = axes.inputs[0].variable;
    const int64_t size = graph_[input].sizes(placement.dim);
    std::vector<std::optional<ir::Placement>> results;
    std::vector<ir::Range> ranges;
    if (axes.kind == Kind::kView) {
      const ir::SymShape after = graph_.shape(axes.outputs[0].variable);
      results.push_back(after_view(placement, graph_.shape(input), after));
    } else if (axes.kind == Kind::kSlice && placement.repeats.is_static()) {
      ranges = ranges_taken(graph_.op(op_), axes, graph_.variables());
      for (const ir::Range& range : ranges) results.push_back(after_slice(placement, range));
    } else if (axes.kind == Kind::kSelect && size <= kMaxBlocks) {
      for (int64_t i = 0; i < size; ++i) ranges.emplace_back(i, i + 1);
    }
    if (results.empty() ||
        !std::ranges::all_of(results, &std::optional<ir::Placement>::has_value)) {
      suggest_boundaries(placement.origin, ranges, size);
      return false;
    }
    for (size_t i = 0; i < results.size(); ++i) set(axes.outputs[i].variable, *results[i]);
    candidate_.plan.ops[op_] = {placement.origin};
    return true;
  }

  /// Guesses that the matmul at `origin` is several fused ones. The next candidate checks that.
  void suggest_boundaries(int origin, const std::vector<ir::Range>& ranges, int64_t size) {
    const int64_t width = analysis_.width(origin, kOutputFeatures);
    std::set<int64_t>& boundaries = strategies_[origin].boundaries;
    for (const auto& [begin, end] : ranges) {
      for (const int64_t at : {begin, end}) {
        if (at == 0 || at == size || at * width % size != 0) continue;
        if (std::ssize(boundaries) + 1 < kMaxBlocks &&
            boundaries.insert(at * width / size).second) {
          candidate_.has_new_boundaries = true;
        }
      }
    }
  }

  void set(int variable, const ir::Placement& placement) {
    divide(placement);
    placements_[variable] = placement;
    int& last_use = region_of(placement.origin).last_use;
    last_use = std::max(last_use, graph_.last_use(variable));
  }

  void divide(const ir::Placement& placement, int64_t alignment = 1) {
    int64_t& units = region_of(placement.origin).units;
    for (const int64_t block : placement.blocks)
      units = std::gcd(units, block % alignment == 0 ? block / alignment : 1);
  }

  void unite(int one, int other) {
    const int first = std::min(first_of_.at(one), first_of_.at(other));
    const int second = std::max(first_of_.at(one), first_of_.at(other));
    if (first == second) return;
    const Region merged = std::move(regions_.extract(second).mapped());
    Region& region = regions_.at(first);
    for (const int origin : merged.origins) {
      first_of_[origin] = first;
      region.origins.push_back(origin);
    }
    region.units = std::gcd(region.units, merged.units);
    region.last_use = std::max(region.last_use, merged.last_use);
    if (region.obstacle.empty()) region.obstacle = merged.obstacle;
  }

  void needs_whole(const ir::Placement& placement) {
    const bool is_random = ir::is_random(graph_.op(op_));
    fail(placement, cat("its result reaches ", analysis_.describe(op_),
                        is_random             ? ", which draws random numbers"
                        : analysis_.axes[op_] ? ", which needs all of it"
                                              : ", for which there is no rule to shard it"));
  }

  void fail(const ir::Placement& placement, const std::string& obstacle) {
    if (Region& region = region_of(placement.origin); region.obstacle.empty())
      region.obstacle = obstacle;
  }

  bool is_sharded(int variable) const { return placements_[variable].is_sharded(); }
  Region& region_of(int origin) { return regions_.at(first_of_.at(origin)); }

  const Analysis& analysis_;
  const ir::Graph& graph_ = analysis_.graph;
  std::map<int, Strategy>& strategies_;
  Candidate candidate_;
  std::vector<ir::Placement>& placements_ = candidate_.plan.placements;
  /// A region is kept under its first origin, which `first_of_` has for each of its origins.
  std::map<int, Region> regions_;
  std::map<int, int> first_of_;
  int op_ = 0;
};

}  // namespace

Candidate propagate(const Analysis& analysis, std::map<int, Strategy>& strategies) {
  return Propagation(analysis, strategies).run(0, /*stops_early=*/false);
}

Candidate propagate_window(const Analysis& analysis, std::map<int, Strategy>& strategies,
                           int begin) {
  return Propagation(analysis, strategies).run(begin, /*stops_early=*/true);
}

}  // namespace tugline::sharding
