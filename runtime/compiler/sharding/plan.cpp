#include "runtime/compiler/sharding/plan.h"

#include <algorithm>

#include "runtime/base/text.h"

namespace tugline::sharding {
namespace {

/// A table or an output head of this size is always worth a collective.
constexpr int64_t kLargeBytes = int64_t{16} << 20;
/// So is a table that is one in so many of the weights' bytes: of tokens, or of positions.
constexpr int64_t kTokenTableShare = 64;
constexpr int64_t kOtherTableShare = 8;
/// A pair of products that narrows the features by this much and widens them again, as an adapter
/// does, costs more in its all-reduce than it saves.
constexpr int64_t kBottleneck = 4;

struct Refusal {
  int start;
  std::string reason;
};

/// Finds the first region of a trial that must be given up.
class Judge {
 public:
  Judge(const Graph& graph, const Trial& trial, int degree)
      : graph_(graph), trial_(trial), steps_(trial.plan.steps), degree_(degree) {}

  std::optional<Refusal> first_refusal() {
    for (const Region& region : trial_.regions) {
      if (auto refusal = judge_alone(region)) return refusal;
    }
    // Only now is it known what the others need whole.
    find_whole_readers();
    for (const auto& [op, step] : steps_) {
      for (const Need& need : step.needs) {
        if (!need.source) continue;
        const int root = need.source->root;
        const bool is_small = graph_.is_weight(root) && graph_.variable(root).sizes_size() < 2;
        if (is_small || !whole_readers_.contains(root)) continue;
        return Refusal{step.start, cat(whole_readers_[root], " needs all of ", name_of(root))};
      }
    }
    return judge_cache();
  }

  int weight_of(int start) const { return steps_.at(start).needs.at(0).source->root; }

  /// Whether a product that pairs with no other is worth an all-gather.
  bool is_output_head(int start) const {
    const Axes& axes = *graph_.axes[start];
    if (axes.kind != Axes::Kind::kProduct || graph_.leads_to_product[axes.outputs[0].variable] ||
        plain_name(graph_.program.ops(start)) == "convolution" ||
        graph_.width(start, kGiven) < degree_) {
      return false;
    }
    const bool is_tied = std::ranges::any_of(steps_, [&](const auto& step) {
      return is_lookup(step.first) && weight_of(step.first) == weight_of(start);
    });
    return is_tied || graph_.width(start, kGiven) > graph_.width(start, kSummed) ||
           byte_count(graph_.variable(weight_of(start))) >= kLargeBytes;
  }

 private:
  std::optional<Refusal> judge_alone(const Region& region) const {
    const int first = region.starts.front();
    if (!region.fault.empty()) return Refusal{first, region.fault};
    if (region.units < degree_) {
      // Without the few heads of keys and values, those of the queries may be enough.
      const int narrowest = std::ranges::min(
          region.starts, {}, [&](int start) { return graph_.width(start, kGiven); });
      return Refusal{narrowest,
                     cat("it divides into only ", region.units,
                         " (heads, groups or features), and there are ", degree_, " ranks")};
    }
    if (is_lookup(first) ? !is_large_table(first) : is_bottleneck(region)) {
      return Refusal{first, "it is too small to be worth an all-reduce"};
    }
    return {};
  }

  bool is_large_table(int op) const {
    const int64_t bytes = byte_count(graph_.variable(weight_of(op)));
    const bool is_of_tokens = graph_.is_fed[graph_.axes[op]->inputs[1].variable];
    return bytes >= kLargeBytes ||
           bytes * (is_of_tokens ? kTokenTableShare : kOtherTableShare) >= graph_.weight_bytes;
  }

  bool is_bottleneck(const Region& region) const {
    const int first = region.starts.front();
    const int64_t least = kBottleneck * graph_.width(first, kGiven);
    if (region.starts.size() > 1 || graph_.width(first, kSummed) < least) return false;
    return std::ranges::any_of(steps_, [&](const auto& entry) {
      const auto& [op, step] = entry;
      return step.start == first && step.ending == Step::Ending::kAllReduce &&
             graph_.width(op, kGiven) >= least;
    });
  }

  /// What a step fetches is fed to the next, so both must be the same share.
  std::optional<Refusal> judge_cache() const {
    std::multimap<int, Split> reads;
    for (const auto& [op, step] : steps_) {
      for (const Need& need : step.needs) {
        if (need.source) reads.emplace(need.source->root, need.source->split);
      }
    }
    const std::string reason = "the cache of keys and values cannot be split in the same way";
    const auto& units = trial_.plan.units;
    for (int back = graph_.cache_size; back > 0; --back) {
      const auto& kept = trial_.plan.splits[graph_.program.fetches().end()[-back]];
      const auto [begin, end] = reads.equal_range(graph_.program.feeds().end()[-back]);
      if (kept && begin == end) return Refusal{kept->start, reason};
      for (auto read = begin; read != end; ++read) {
        const Split& split = read->second;
        if (!kept || !kept->has_layout_of(split) ||
            units.at(kept->start) != units.at(split.start)) {
          return Refusal{split.start, reason};
        }
      }
    }
    return {};
  }

  void find_whole_readers() {
    for (const int fetch : graph_.program.fetches()) whole_readers_[fetch] = "an output";
    for (int i = graph_.program.ops_size() - 1; i >= 0; --i) {
      const pb::Op& op = graph_.program.ops(i);
      const std::vector<int> outputs = outputs_of(op);
      const auto read = std::ranges::find_if(
          outputs, [&](int output) { return whole_readers_.contains(output); });
      if (read == outputs.end() && !outputs.empty() && op.writes().empty()) continue;
      std::vector<int> inputs = inputs_of(op);
      if (const auto step = steps_.find(i); step != steps_.end()) {
        for (const Need& need : step->second.needs) {
          const int input = graph_.axes[i]->inputs[need.input].variable;
          if (need.source) inputs.erase(std::ranges::find(inputs, input));
        }
      }
      // A transpose is not what a user would look for.
      const bool passes_on = inputs.size() == 1 && read != outputs.end() && plain_name(op) == "t";
      const std::string reader = passes_on ? whole_readers_[*read] : graph_.describe(i);
      for (const int input : inputs) whole_readers_[input] = reader;
    }
  }

  bool is_lookup(int op) const { return graph_.axes[op]->kind == Axes::Kind::kLookup; }

  std::string name_of(int root) const {
    return graph_.is_weight(root) ? graph_.variable(root).name() : "the cache";
  }

  const Graph& graph_;
  const Trial& trial_;
  const std::map<int, Step>& steps_;
  const int degree_;
  /// By variable, something that reads it other than through a `Source`.
  std::map<int, std::string> whole_readers_;
};

}  // namespace

Plan make_plan(const Graph& graph, int degree) {
  std::map<int, Attempt> attempts;
  std::map<int, std::string> reasons;
  // One refusal at a time: the product that ended a region may begin one once that is gone.
  while (true) {
    Trial trial = try_splits(graph, attempts);
    if (trial.has_new_cuts) continue;
    Judge judge(graph, trial, degree);
    const std::optional<Refusal> refusal = judge.first_refusal();
    if (!refusal) {
      trial.plan.reasons = std::move(reasons);
      return std::move(trial.plan);
    }
    Attempt& attempt = attempts[refusal->start];
    const bool gathers =
        attempt.kind == Attempt::Kind::kSplit && judge.is_output_head(refusal->start);
    attempt = {gathers ? Attempt::Kind::kGather : Attempt::Kind::kNone};
    if (!gathers) reasons.try_emplace(judge.weight_of(refusal->start), refusal->reason);
  }
}

}  // namespace tugline::sharding
