#include "runtime/compiler/sharding/plan.h"

#include <algorithm>

#include "runtime/base/text.h"

namespace tugline::sharding {
namespace {

/// A table or an output head of this size is always worth a collective.
constexpr int64_t kLargeBytes = int64_t{16} << 20;
/// So is a table of tokens or of positions, if all weights are at most this many times its size.
constexpr int64_t kTokenTableRatio = 64;
constexpr int64_t kOtherTableRatio = 8;
/// A pair of matmuls that narrows the features by this much and widens them again, as an adapter
/// does, costs more in its all-reduce than it saves.
constexpr int64_t kBottleneck = 4;

/// The facts that decide whether a sharding is worth its collective.
struct Payoffs {
  explicit Payoffs(const Analysis& analysis)
      : depends_on_values(analysis.program.variables_size()),
        feeds_matmul(analysis.program.variables_size()) {
    const ir::Graph& graph = analysis.graph;
    for (int i = 0; i < graph.variables().size(); ++i) {
      if (analysis.is_weight(i)) weight_bytes += byte_count(graph[i]);
    }
    for (const int feed : analysis.program.feeds()) depends_on_values[feed] = true;
    // A paged decoder is fed its positions, whose table must be placed as in the other programs.
    const bool is_paged = std::ranges::count(graph.ops(), ir::kPagedAttentionOp, &pb::Op::type) > 0;
    if (is_paged && analysis.program.feeds_size() > 1)
      depends_on_values[analysis.program.feeds(1)] = false;
    const auto depends = [&](int v) -> bool { return depends_on_values[v]; };
    for (const pb::Op& op : graph.ops()) {
      const bool reads_values =
          op.type() != ir::kSizeOp && std::ranges::any_of(inputs_of(op), depends);
      for (const int output : outputs_of(op)) depends_on_values[output] = reads_values;
      for (const int written : op.writes())
        depends_on_values[written] = reads_values || depends(written);
    }
    const auto feeds = [&](int v) -> bool { return feeds_matmul[v]; };
    for (int i = graph.size() - 1; i >= 0; --i) {
      const pb::Op& op = graph.op(i);
      if ((analysis.axes[i] && analysis.axes[i]->kind == Axes::Kind::kMatmul) ||
          std::ranges::any_of(outputs_of(op), feeds) || std::ranges::any_of(op.writes(), feeds)) {
        for (const int input : inputs_of(op)) feeds_matmul[input] = true;
      }
    }
  }

  /// For each variable, whether it depends on a request's values and not only on its sizes.
  std::vector<bool> depends_on_values;
  /// For each variable, whether a later matmul depends on it.
  std::vector<bool> feeds_matmul;
  int64_t weight_bytes = 0;
};

struct Rejection {
  int origin;
  std::string reason;
};

/// Finds the first region of a candidate that must be dropped.
class PlanChecker {
 public:
  PlanChecker(const Analysis& analysis, const Payoffs& payoffs, const Candidate& candidate,
              int degree)
      : analysis_(analysis), payoffs_(payoffs), candidate_(candidate), degree_(degree) {}

  std::optional<Rejection> first_rejected_region() const {
    for (const Region& region : candidate_.regions) {
      if (auto rejection = check_region(region)) return rejection;
    }
    return {};
  }

  std::optional<Rejection> first_rejection() {
    if (auto rejection = first_rejected_region()) return rejection;
    // Which variables are read whole is known only once all regions have passed.
    find_whole_readers();
    for (const auto& [op, planned] : ops_) {
      for (const ShardedInput& sharded : planned.inputs) {
        if (!sharded.source) continue;
        const int root = sharded.source->root;
        const bool is_small = analysis_.is_weight(root) && graph_[root].sizes_size() < 2;
        if (is_small || !whole_readers_.contains(root)) continue;
        return Rejection{planned.origin,
                         cat(whole_readers_[root], " needs all of ", name_of(root))};
      }
    }
    return check_cache();
  }

  int weight_of(int origin) const { return ops_.at(origin).inputs.at(0).source->root; }

  /// Whether a matmul that pairs with no other is worth an all-gather.
  bool is_output_head(int origin) const {
    const Axes& axes = *analysis_.axes[origin];
    if (axes.kind != Axes::Kind::kMatmul || payoffs_.feeds_matmul[axes.outputs[0].variable] ||
        ir::base_name(graph_.op(origin).type()) == "convolution" ||
        analysis_.width(origin, kOutputFeatures) < degree_) {
      return false;
    }
    const bool is_tied = std::ranges::any_of(ops_, [&](const auto& planned) {
      return is_embedding(planned.first) && weight_of(planned.first) == weight_of(origin);
    });
    return is_tied ||
           analysis_.width(origin, kOutputFeatures) > analysis_.width(origin, kContracted) ||
           byte_count(graph_[weight_of(origin)]) >= kLargeBytes;
  }

 private:
  std::optional<Rejection> check_region(const Region& region) const {
    const int first = region.origins.front();
    if (!region.obstacle.empty()) return Rejection{first, region.obstacle};
    if (region.units < degree_) {
      // Without the few heads of keys and values, those of the queries may be enough.
      const int narrowest = std::ranges::min(
          region.origins, {}, [&](int origin) { return analysis_.width(origin, kOutputFeatures); });
      return Rejection{narrowest,
                       cat("it divides into only ", region.units,
                           " (heads, groups or features), and there are ", degree_, " ranks")};
    }
    if (is_embedding(first) ? !is_large_table(first) : is_bottleneck(region)) {
      return Rejection{first, "it is too small to be worth an all-reduce"};
    }
    return {};
  }

  bool is_large_table(int op) const {
    const int64_t bytes = byte_count(graph_[weight_of(op)]);
    const bool is_of_tokens = payoffs_.depends_on_values[analysis_.axes[op]->inputs[1].variable];
    return bytes >= kLargeBytes ||
           bytes * (is_of_tokens ? kTokenTableRatio : kOtherTableRatio) >= payoffs_.weight_bytes;
  }

  bool is_bottleneck(const Region& region) const {
    const int first = region.origins.front();
    const int64_t least = kBottleneck * analysis_.width(first, kOutputFeatures);
    if (region.origins.size() > 1 || analysis_.width(first, kContracted) < least) return false;
    return std::ranges::any_of(ops_, [&](const auto& entry) {
      const auto& [op, planned] = entry;
      return planned.origin == first && planned.collective == ShardedOp::Collective::kAllReduce &&
             analysis_.width(op, kOutputFeatures) >= least;
    });
  }

  /// What one decode step fetches is fed to the next, so both must have the same placement.
  std::optional<Rejection> check_cache() const {
    std::multimap<int, ir::Placement> reads;
    for (const auto& [op, planned] : ops_) {
      for (const ShardedInput& sharded : planned.inputs) {
        if (sharded.source) reads.emplace(sharded.source->root, sharded.source->placement);
      }
    }
    const std::string reason = "the KV cache cannot be sharded in the same way";
    const auto& units = candidate_.plan.units;
    for (int back = analysis_.cache_size; back > 0; --back) {
      const auto& kept = candidate_.plan.placements[analysis_.program.fetches().end()[-back]];
      const auto [begin, end] = reads.equal_range(analysis_.program.feeds().end()[-back]);
      if (kept.is_sharded() && begin == end) return Rejection{kept.origin, reason};
      for (auto read = begin; read != end; ++read) {
        const ir::Placement& placement = read->second;
        if (!kept.has_layout_of(placement) || units.at(kept.origin) != units.at(placement.origin)) {
          return Rejection{placement.origin, reason};
        }
      }
    }
    return {};
  }

  void find_whole_readers() {
    for (const int fetch : analysis_.program.fetches()) whole_readers_[fetch] = "an output";
    for (int i = graph_.size() - 1; i >= 0; --i) {
      const pb::Op& op = graph_.op(i);
      const std::vector<int> outputs = outputs_of(op);
      const auto read = std::ranges::find_if(
          outputs, [&](int output) { return whole_readers_.contains(output); });
      if (read == outputs.end() && !outputs.empty() && op.writes().empty()) continue;
      std::vector<int> inputs = inputs_of(op);
      if (const auto planned = ops_.find(i); planned != ops_.end()) {
        for (const ShardedInput& sharded : planned->second.inputs) {
          const int input = analysis_.axes[i]->inputs[sharded.input].variable;
          if (sharded.source) inputs.erase(std::ranges::find(inputs, input));
        }
      }
      // A transpose is not what a user would look for.
      const bool passes_on =
          inputs.size() == 1 && read != outputs.end() && ir::base_name(op.type()) == "t";
      const std::string reader = passes_on ? whole_readers_[*read] : analysis_.describe(i);
      for (const int input : inputs) whole_readers_[input] = reader;
    }
  }

  bool is_embedding(int op) const { return analysis_.axes[op]->kind == Axes::Kind::kEmbedding; }

  std::string name_of(int root) const {
    return analysis_.is_weight(root) ? graph_[root].name() : "the KV cache";
  }

  const Analysis& analysis_;
  const ir::Graph& graph_ = analysis_.graph;
  const Payoffs& payoffs_;
  const Candidate& candidate_;
  const std::map<int, ShardedOp>& ops_ = candidate_.plan.ops;
  const int degree_;
  /// For each variable that is read other than through a `ShardSource`, a description of a reader.
  std::map<int, std::string> whole_readers_;
};

}  // namespace

Plan make_plan(const Analysis& analysis, int degree) {
  const Payoffs payoffs(analysis);
  std::map<int, Strategy> strategies;
  std::map<int, std::string> reasons;
  // Regions are dropped one at a time, because the matmul that ended one may then begin another.
  // Most are decided by the ops near them, which keeps the time linear in the number of layers.
  for (int begin = 0; begin < analysis.graph.size();) {
    const Candidate window = propagate_window(analysis, strategies, begin);
    if (window.has_new_boundaries) continue;
    const PlanChecker checker(analysis, payoffs, window, degree);
    const std::optional<Rejection> rejection = checker.first_rejected_region();
    if (!rejection) {
      begin = window.end;
      continue;
    }
    // Whether an output head is tied shows only in the whole program.
    if (!payoffs.feeds_matmul[analysis.axes[rejection->origin]->outputs[0].variable]) break;
    strategies[rejection->origin] = {Strategy::Kind::kReplicate};
    reasons.try_emplace(checker.weight_of(rejection->origin), rejection->reason);
  }
  while (true) {
    Candidate candidate = propagate(analysis, strategies);
    if (candidate.has_new_boundaries) continue;
    PlanChecker checker(analysis, payoffs, candidate, degree);
    const std::optional<Rejection> rejection = checker.first_rejection();
    if (!rejection) {
      candidate.plan.reasons = std::move(reasons);
      return std::move(candidate.plan);
    }
    Strategy& strategy = strategies[rejection->origin];
    const bool gathers =
        strategy.kind == Strategy::Kind::kShard && checker.is_output_head(rejection->origin);
    strategy = {gathers ? Strategy::Kind::kShardAndGather : Strategy::Kind::kReplicate};
    if (!gathers) reasons.try_emplace(checker.weight_of(rejection->origin), rejection->reason);
  }
}

}  // namespace tugline::sharding
