#include <algorithm>
#include <map>
#include <numeric>

#include "runtime/compiler/passes/rewrites.h"

namespace tugline {
namespace {

constexpr int kMostStretches = 64;

/// Splits a forward pass into stretches. The backward pass repeats each
/// stretch just before it first needs it, from the values that cross between stretches.
class Recomputation {
 public:
  Recomputation(pb::Body& forward, pb::Body& backward, const Variables& variables,
                const std::set<int>& pinned, const std::set<int>& changing)
      : forward_(forward), backward_(backward), variables_(variables), changing_(changing) {
    for (int i = 0; i < forward.ops_size(); ++i) {
      repeatable_.push_back(without_statistics(forward.ops(i)));
      for (const int made : outputs_of(forward.ops(i))) {
        if (storage(made) == made && !pinned.contains(made)) makers_[made] = i;
      }
      for (const int written : forward.ops(i).writes()) last_writes_[storage(written)] = i;
    }
    divide();
    keep_what_crosses();
    while (keep_what_cannot_be_repeated()) {
    }
  }

  void apply() {
    std::map<int, Ops> repeats;
    std::set<int> needed = read_by_backward();
    std::erase_if(needed, [&](int memory) { return !makers_.contains(memory); });
    for (int i = forward_.ops_size() - 1; i >= 0; --i) {
      if (std::ranges::none_of(touched(i), [&](int memory) { return needed.contains(memory); }))
        continue;
      for (const int input : inputs_of(repeatable_[i])) {
        if (is_dropped(input)) needed.insert(storage(input));
      }
      *repeats[stretch_of_[i]].Add() = as_repeat(repeatable_[i]);
    }

    Ops ops;
    std::set<int> frees;
    for (pb::Op& op : *backward_.mutable_ops()) {
      for (const int input : inputs_of(op)) {
        if (!is_dropped(input)) continue;
        auto stretch = repeats.extract(stretch_of_[makers_.at(storage(input))]);
        if (!stretch) continue;
        for (auto repeat = stretch.mapped().rbegin(); repeat != stretch.mapped().rend(); ++repeat) {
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
  int storage(int variable) const { return variables_[variable].storage(); }
  bool is_dropped(int variable) const { return makers_.contains(storage(variable)); }

  /// In training, batch norm's result does not depend on the statistics that it updates.
  pb::Op without_statistics(pb::Op op) const {
    const bool is_batch_norm = op.type() == "aten::native_batch_norm" ||
                               op.type() == "aten::cudnn_batch_norm" ||
                               op.type() == "tugline::batch_norm";
    if (!is_batch_norm || op.writes().empty()) return op;
    for (pb::Value& argument : *op.mutable_arguments()) {
      if (argument.has_variable() && std::ranges::count(op.writes(), argument.variable()) > 0)
        argument.Clear();
    }
    op.clear_writes();
    return op;
  }

  /// The memory that an op makes, views or writes.
  std::vector<int> touched(int op) const {
    std::vector<int> memory = outputs_of(repeatable_[op]);
    std::ranges::copy(repeatable_[op].writes(), std::back_inserter(memory));
    for (int& each : memory) each = storage(each);
    return memory;
  }

  std::set<int> read_by_backward() const {
    std::set<int> memory;
    for (const pb::Op& op : backward_.ops()) {
      for (const int input : inputs_of(op)) memory.insert(storage(input));
    }
    return memory;
  }

  /// Entry i is the bytes that a cut before op i would keep.
  std::vector<int64_t> crossing_bytes() const {
    std::map<int, int> last_uses;
    for (int i = 0; i < forward_.ops_size(); ++i) {
      for (const int variable : variables_of(forward_.ops(i))) last_uses[storage(variable)] = i;
    }
    std::vector<int64_t> bytes(forward_.ops_size() + 1);
    for (const auto& [memory, maker] : makers_) {
      bytes[maker + 1] += byte_count(variables_[memory]);
      bytes[last_uses[memory] + 1] -= byte_count(variables_[memory]);
    }
    std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
    return bytes;
  }

  /// Of the cuts that leave no stretch more than some limit to save, those that keep the least. It
  /// tries limits in small steps, for the least sum of the two.
  void divide() {
    const int ops = forward_.ops_size();
    std::vector<int64_t> saved_before(ops + 1);
    for (const int memory : read_by_backward()) {
      if (makers_.contains(memory))
        saved_before[makers_.at(memory) + 1] += byte_count(variables_[memory]);
    }
    std::partial_sum(saved_before.begin(), saved_before.end(), saved_before.begin());
    const std::vector<int64_t> crossing = crossing_bytes();

    stretch_of_.assign(ops, 0);
    int64_t least = saved_before.back();
    for (int64_t limit = least; limit > saved_before.back() / kMostStretches;
         limit = limit * 4 / 5) {
      // For the ops before each index: the least that cuts keep, and where the last stretch begins.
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
        std::fill(stretch_of_.begin() + begins[end], stretch_of_.begin() + end, begins[end]);
      }
    }
  }

  void keep_what_crosses() {
    for (int i = 0; i < forward_.ops_size(); ++i) {
      for (const int variable : variables_of(forward_.ops(i))) {
        const auto maker = makers_.find(storage(variable));
        if (maker != makers_.end() && stretch_of_[maker->second] != stretch_of_[i])
          makers_.erase(maker);
      }
    }
    for (const int memory : changing_) makers_.erase(memory);
  }

  bool can_repeat(int index) const {
    const pb::Op& op = repeatable_[index];
    auto is_as_it_was = [&](int input) {
      const auto write = last_writes_.find(storage(input));
      return is_dropped(input) || (!changing_.contains(storage(input)) &&
                                   (write == last_writes_.end() || write->second < index));
    };
    // A callback may have effects, or draw numbers, that we cannot see.
    return op.blocks().empty() && !is_python_op(op.type()) &&
           std::ranges::all_of(inputs_of(op), is_as_it_was);
  }

  bool keep_what_cannot_be_repeated() {
    const size_t before = makers_.size();
    for (int i = 0; i < forward_.ops_size(); ++i) {
      if (can_repeat(i)) continue;
      for (const int memory : touched(i)) makers_.erase(memory);
    }
    return makers_.size() < before;
  }

  void forgo_kept(pb::Value& result) const {
    if (result.has_variable() && !is_dropped(result.variable())) result.Clear();
    if (!result.has_list()) return;
    for (pb::Value& item : *result.mutable_list()->mutable_items()) forgo_kept(item);
  }

  pb::Op as_repeat(pb::Op op) const {
    op.set_role(pb::BACKWARD);
    op.set_random_ordinal(-op.random_ordinal());
    for (pb::Value& result : *op.mutable_results()) forgo_kept(result);
    return op;
  }

  pb::Body& forward_;
  pb::Body& backward_;
  const Variables& variables_;
  const std::set<int>& changing_;
  /// By forward op.
  std::vector<pb::Op> repeatable_;
  /// The first op of each op's stretch.
  std::vector<int> stretch_of_;
  /// By storage, the op that makes it. Only what the forward pass may drop stays in here.
  std::map<int, int> makers_;
  std::map<int, int> last_writes_;
};

}  // namespace

void recompute(pb::Body& forward, pb::Body& backward, const Variables& variables,
               const std::set<int>& pinned, const std::set<int>& changing) {
  Recomputation(forward, backward, variables, pinned, changing).apply();
}

}  // namespace tugline
