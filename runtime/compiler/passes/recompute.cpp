#include <algorithm>
#include <map>
#include <numeric>

#include "runtime/compiler/passes/stage_passes.h"
#include "runtime/ir/graph.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

constexpr int kMostSegments = 64;

/// Returns the temporary storages that both bodies use.
std::set<int> saved_storages(const pb::Body& forward, const pb::Body& backward,
                             const Variables& variables) {
  std::set<int> used;
  for (const pb::Op& op : forward.ops()) {
    for (const int index : variables_of(op)) used.insert(variables[index].storage());
  }
  std::set<int> saved;
  for (const pb::Op& op : backward.ops()) {
    for (const int index : inputs_of(op)) {
      const int storage = variables[index].storage();
      if (variables[storage].kind() == pb::Variable::TEMPORARY && used.contains(storage))
        saved.insert(storage);
    }
  }
  return saved;
}

/// Splits a forward pass into segments, and keeps the values that cross between them. The backward
/// pass recomputes each dropped value just before it first needs it.
class Recomputation {
 public:
  Recomputation(pb::Body& forward, pb::Body& backward, const Variables& variables,
                const RecomputeOptions& options)
      : forward_(forward),
        backward_(backward),
        graph_(forward, variables),
        backward_graph_(backward, variables),
        changing_(options.changing) {
    for (const pb::Op& op : forward.ops()) {
      repeatable_.push_back(without_statistics(op));
      for (const int output : outputs_of(op)) {
        if (storage(output) == output && !options.pinned.contains(output)) dropped_.insert(output);
      }
    }
    divide();
    keep_what_crosses();
    while (keep_what_cannot_be_recomputed()) {
    }
    if (options.budget_bytes > 0) drop_only_enough(options.budget_bytes, options.processor);
  }

  void apply() {
    std::vector<int> repeated;
    std::set<int> needed = dropped_;
    std::erase_if(needed, [&](int memory) { return !backward_graph_.is_read(memory); });
    for (int i = forward_.ops_size() - 1; i >= 0; --i) {
      if (std::ranges::none_of(touched(i), [&](int memory) { return needed.contains(memory); }))
        continue;
      for (const int input : inputs_of(repeatable_[i])) {
        if (is_dropped(input)) needed.insert(storage(input));
      }
      repeated.push_back(i);
    }
    const std::map<int, int> group_of = group_storages(repeated);
    std::map<int, Ops> repeats;
    for (const int i : repeated)
      *repeats[group_of.at(dropped_by(i)[0])].Add() = as_recomputed(repeatable_[i]);

    Ops ops;
    std::set<int> frees;
    for (pb::Op& op : *backward_.mutable_ops()) {
      for (const int input : inputs_of(op)) {
        if (!is_dropped(input)) continue;
        auto group = repeats.extract(group_of.at(storage(input)));
        if (!group) continue;
        for (auto repeat = group.mapped().rbegin(); repeat != group.mapped().rend(); ++repeat) {
          for (const int made : outputs_of(*repeat)) frees.insert(made);
          *ops.Add() = std::move(*repeat);
        }
      }
      *ops.Add() = std::move(op);
    }
    backward_.mutable_ops()->Swap(&ops);
    forward_.mutable_frees()->Add(frees.begin(), frees.end());
  }

 private:
  /// What it takes to drop one more saved value.
  struct Drop {
    std::set<int> storages;
    std::set<int> ops;
    /// The storages that those ops read, and that must be kept for them.
    std::set<int> newly_saved;
    int64_t freed_bytes = 0;
    double seconds = 0;
  };
  /// The choices of `drop_only_enough` so far.
  struct Selection {
    /// For each storage that can be dropped, the ops that touch it.
    std::map<int, std::vector<int>> makers;
    std::vector<double> op_seconds;
    std::set<int> saved;
    std::set<int> dropped;
    std::set<int> repeated;
  };

  int storage(int variable) const { return graph_[variable].storage(); }
  int segment_of_storage(int variable) const {
    return segment_of_[graph_.producer(storage(variable))];
  }
  bool is_dropped(int variable) const { return dropped_.contains(storage(variable)); }

  /// In training, batch norm's result does not depend on the statistics that it updates.
  pb::Op without_statistics(pb::Op op) const {
    if (!has_trait(op, ir::kBatchNorm) || op.writes().empty()) return op;
    for (pb::Value& argument : *op.mutable_arguments()) {
      if (argument.has_variable() && std::ranges::count(op.writes(), argument.variable()) > 0)
        argument.Clear();
    }
    op.clear_writes();
    return op;
  }

  /// The storages that an op produces, views or writes.
  std::vector<int> touched(int op) const {
    std::vector<int> memory = outputs_of(repeatable_[op]);
    std::ranges::copy(repeatable_[op].writes(), std::back_inserter(memory));
    for (int& each : memory) each = storage(each);
    return memory;
  }

  std::vector<int> dropped_by(int op) const {
    std::vector<int> memory = variables_of(repeatable_[op]);
    for (int& each : memory) each = storage(each);
    std::erase_if(memory, [&](int each) { return !dropped_.contains(each); });
    return memory;
  }

  /// Numbers the dropped storages alike if one of those ops joins them. A group is recomputed in
  /// the order of the forward pass, which keeps its reads and writes in theirs.
  std::map<int, int> group_storages(const std::vector<int>& ops) const {
    std::map<int, int> groups;
    for (const int memory : dropped_) groups[memory] = memory;
    auto root_of = [&](int memory) {
      while (groups[memory] != memory) memory = groups[memory] = groups[groups[memory]];
      return memory;
    };
    for (const int op : ops) {
      const std::vector<int> joined = dropped_by(op);
      for (const int memory : joined) groups[root_of(memory)] = root_of(joined[0]);
    }
    for (const int memory : dropped_) groups[memory] = root_of(memory);
    return groups;
  }

  /// Entry i is the bytes that a cut before op i would keep.
  std::vector<int64_t> crossing_bytes() const {
    std::vector<int64_t> bytes(forward_.ops_size() + 1);
    for (const int memory : dropped_) {
      bytes[graph_.producer(memory) + 1] += byte_count(graph_[memory]);
      bytes[graph_.last_access(memory) + 1] -= byte_count(graph_[memory]);
    }
    std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
    return bytes;
  }

  /// Chooses the segments. For a limit on the bytes that one segment saves, it finds the cuts that
  /// keep the fewest bytes. It tries limits in small steps, and minimises the sum of the two.
  void divide() {
    const int ops = forward_.ops_size();
    std::vector<int64_t> saved_before(ops + 1);
    for (const int memory : dropped_) {
      if (backward_graph_.is_read(memory))
        saved_before[graph_.producer(memory) + 1] += byte_count(graph_[memory]);
    }
    std::partial_sum(saved_before.begin(), saved_before.end(), saved_before.begin());
    const std::vector<int64_t> crossing = crossing_bytes();

    segment_of_.assign(ops, 0);
    int64_t least = saved_before.back();
    for (int64_t limit = least; limit > saved_before.back() / kMostSegments;
         limit = limit * 4 / 5) {
      // For the ops before each index: the least that cuts keep, and where the last segment begins.
      std::vector<int64_t> kept(ops + 1);
      std::vector<int> begins(ops + 1);
      for (int end = 1; end <= ops; ++end) {
        int& best = begins[end] = end - 1;
        for (int begin = end - 2; begin >= 0 && saved_before[end] - saved_before[begin] <= limit;
             --begin) {
          if (kept[begin] <= kept[best]) best = begin;
        }
        kept[end] = kept[best] + crossing[end];
      }
      if (limit + kept[ops] >= least) continue;
      least = limit + kept[ops];
      for (int end = ops; end > 0; end = begins[end]) {
        std::fill(segment_of_.begin() + begins[end], segment_of_.begin() + end, begins[end]);
      }
    }
  }

  void keep_what_crosses() {
    for (int i = 0; i < forward_.ops_size(); ++i) {
      for (const int variable : variables_of(forward_.ops(i))) {
        if (is_dropped(variable) && segment_of_storage(variable) != segment_of_[i])
          dropped_.erase(storage(variable));
      }
    }
    for (const int memory : changing_) dropped_.erase(memory);
  }

  bool can_recompute(int index) const {
    const pb::Op& op = repeatable_[index];
    auto is_unchanged = [&](int input) {
      return is_dropped(input) ||
             (!changing_.contains(storage(input)) && graph_.is_unchanged_from(index, input));
    };
    // A callback may have effects, or draw numbers, that we cannot see.
    return op.blocks().empty() && !has_trait(op, ir::kPython) &&
           !has_trait(op, ir::kTensorCollective) &&
           std::ranges::all_of(inputs_of(op), is_unchanged);
  }

  bool keep_what_cannot_be_recomputed() {
    const size_t before = dropped_.size();
    for (int i = 0; i < forward_.ops_size(); ++i) {
      if (can_recompute(i)) continue;
      for (const int memory : touched(i)) dropped_.erase(memory);
    }
    return dropped_.size() < before;
  }

  Drop plan_drop(int memory, const Selection& chosen) const {
    Drop drop;
    drop.storages = {memory};
    for (std::vector<int> pending{memory}; !pending.empty();) {
      const int next = pending.back();
      pending.pop_back();
      if (chosen.saved.contains(next)) drop.freed_bytes += byte_count(graph_[next]);
      for (const int op : chosen.makers.at(next)) {
        if (!drop.ops.insert(op).second) continue;
        if (!chosen.repeated.contains(op)) drop.seconds += chosen.op_seconds[op];
        for (const int input : inputs_of(repeatable_[op])) {
          const int read = storage(input);
          const bool is_saved = chosen.saved.contains(read);
          if (chosen.dropped.contains(read) || (is_saved && graph_.is_unchanged_from(op, input)))
            continue;
          if (dropped_.contains(read)) {
            if (drop.storages.insert(read).second) pending.push_back(read);
          } else if (graph_[read].kind() == pb::Variable::TEMPORARY &&
                     drop.newly_saved.insert(read).second) {
            drop.freed_bytes -= byte_count(graph_[read]);
          }
        }
      }
    }
    return drop;
  }

  std::vector<Drop> plan_drops(int segment, const Selection& chosen) const {
    std::vector<Drop> drops;
    for (int op = segment; op < forward_.ops_size() && segment_of_[op] == segment; ++op) {
      for (const int output : outputs_of(repeatable_[op])) {
        if (dropped_.contains(output) && chosen.saved.contains(output))
          drops.push_back(plan_drop(output, chosen));
      }
    }
    return drops;
  }

  /// Of all that could be dropped, it takes one value after another, each time the one that frees
  /// the most bytes for its time. Results of norms and activations go first, and matmuls' last.
  void drop_only_enough(int64_t budget_bytes, Processor processor) {
    Selection chosen;
    for (int i = 0; i < forward_.ops_size(); ++i) {
      chosen.op_seconds.push_back(op_seconds(repeatable_[i], graph_.variables(), processor));
      for (const int memory : touched(i)) chosen.makers[memory].push_back(i);
    }
    chosen.saved = saved_storages(forward_, backward_, graph_.variables());
    std::map<int, std::vector<Drop>> by_segment;
    for (const int segment : segment_of_) {
      if (!by_segment.contains(segment)) by_segment[segment] = plan_drops(segment, chosen);
    }

    int64_t excess = saved_bytes(forward_, backward_, graph_.variables()) - budget_bytes;
    // A value that frees nothing yet may let the next one free more.
    auto price = [&](const Drop& drop) {
      const auto useful = static_cast<double>(std::min(drop.freed_bytes, excess));
      return useful > 0 ? std::pair(0, drop.seconds / useful) : std::pair(1, -useful);
    };
    std::vector<int> order;
    std::pair<int64_t, size_t> best{excess, 0};
    while (excess > 0) {
      const Drop* next = nullptr;
      for (const auto& [segment, drops] : by_segment) {
        for (const Drop& drop : drops) {
          if (next == nullptr || price(drop) < price(*next)) next = &drop;
        }
      }
      if (next == nullptr) break;
      for (const int memory : next->storages) {
        chosen.saved.erase(memory);
        chosen.dropped.insert(memory);
        order.push_back(memory);
      }
      chosen.saved.insert(next->newly_saved.begin(), next->newly_saved.end());
      chosen.repeated.insert(next->ops.begin(), next->ops.end());
      excess -= next->freed_bytes;
      best = std::min(best, {excess, order.size()});
      const int segment = segment_of_storage(order.back());
      by_segment[segment] = plan_drops(segment, chosen);
    }
    order.resize(best.second);
    dropped_ = {order.begin(), order.end()};
  }

  void discard_if_kept(pb::Value& result) const {
    if (result.has_variable() && !is_dropped(result.variable())) result.Clear();
    if (!result.has_list()) return;
    for (pb::Value& item : *result.mutable_list()->mutable_items()) discard_if_kept(item);
  }

  pb::Op as_recomputed(pb::Op op) const {
    op.set_role(pb::BACKWARD);
    op.set_random_ordinal(-std::abs(op.random_ordinal()));
    for (pb::Value& result : *op.mutable_results()) discard_if_kept(result);
    return op;
  }

  pb::Body& forward_;
  pb::Body& backward_;
  const ir::Graph graph_;
  const ir::Graph backward_graph_;
  const std::set<int>& changing_;
  /// Each forward op as it would be recomputed.
  std::vector<pb::Op> repeatable_;
  /// The first op of each op's segment.
  std::vector<int> segment_of_;
  /// The storages that the forward pass may still drop.
  std::set<int> dropped_;
};

}  // namespace

int64_t saved_bytes(const pb::Body& forward, const pb::Body& backward, const Variables& variables) {
  int64_t bytes = 0;
  for (const int storage : saved_storages(forward, backward, variables))
    bytes += byte_count(variables[storage]);
  return bytes;
}

void recompute(pb::Body& forward, pb::Body& backward, const Variables& variables,
               const RecomputeOptions& options) {
  Recomputation(forward, backward, variables, options).apply();
}

}  // namespace tugline
