#include <algorithm>
#include <map>
#include <numeric>

#include "runtime/compiler/passes/stage_passes.h"
#include "runtime/ir/graph.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

constexpr int kMostSegments = 64;

/// Splits a forward pass into segments. The backward pass recomputes each segment
/// just before it first needs it, from the values that cross between segments.
class Recomputation {
 public:
  Recomputation(pb::Body& forward, pb::Body& backward, const Variables& variables,
                const std::set<int>& pinned, const std::set<int>& changing)
      : forward_(forward),
        backward_(backward),
        graph_(forward, variables),
        backward_graph_(backward, variables),
        changing_(changing) {
    for (const pb::Op& op : forward.ops()) {
      repeatable_.push_back(without_statistics(op));
      for (const int output : outputs_of(op)) {
        if (storage(output) == output && !pinned.contains(output)) dropped_.insert(output);
      }
    }
    divide();
    keep_what_crosses();
    while (keep_what_cannot_be_recomputed()) {
    }
  }

  void apply() {
    std::map<int, Ops> repeats;
    std::set<int> needed = dropped_;
    std::erase_if(needed, [&](int memory) { return !backward_graph_.is_read(memory); });
    for (int i = forward_.ops_size() - 1; i >= 0; --i) {
      if (std::ranges::none_of(touched(i), [&](int memory) { return needed.contains(memory); }))
        continue;
      for (const int input : inputs_of(repeatable_[i])) {
        if (is_dropped(input)) needed.insert(storage(input));
      }
      *repeats[segment_of_[i]].Add() = as_recomputed(repeatable_[i]);
    }

    Ops ops;
    std::set<int> frees;
    for (pb::Op& op : *backward_.mutable_ops()) {
      for (const int input : inputs_of(op)) {
        if (!is_dropped(input)) continue;
        auto segment = repeats.extract(segment_of_storage(input));
        if (!segment) continue;
        for (auto repeat = segment.mapped().rbegin(); repeat != segment.mapped().rend(); ++repeat) {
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

void recompute(pb::Body& forward, pb::Body& backward, const Variables& variables,
               const std::set<int>& pinned, const std::set<int>& changing) {
  Recomputation(forward, backward, variables, pinned, changing).apply();
}

}  // namespace tugline
