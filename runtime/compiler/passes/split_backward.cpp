#include <algorithm>
#include <set>

#include "runtime/compiler/passes/stage_passes.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

/// Splits each convolution's backward op in two: one for the input's gradient, one for the
/// weights'.
Ops with_convolutions_split(const Ops& ops) {
  Ops split;
  for (const pb::Op& op : ops) {
    *split.Add() = op;
    if (op.type() != "aten::convolution_backward" || !op.results(0).has_variable() ||
        !op.results(1).has_variable()) {
      continue;
    }
    auto omit = [](pb::Op& half, int result) {
      half.mutable_results(result)->Clear();
      half.mutable_arguments()->rbegin()->mutable_list()->mutable_items(result)->set_boolean(false);
    };
    omit(*split.rbegin(), 1);
    omit(*split.rbegin(), 2);
    omit(*split.Add() = op, 0);
  }
  return split;
}

}  // namespace

Ops take_weight_gradients(pb::Body& backward, const Variables& variables,
                          const std::set<int>& changing, const std::set<int>& read_later) {
  Ops ops = with_convolutions_split(backward.ops());

  // These hold what the later ops that stay in the body read and write.
  std::set<int> needed;
  std::set<int> read_storages;
  std::set<int> written_storages = changing;
  auto need = [&](const auto& indices) {
    for (const int index : indices) {
      needed.insert(index);
      read_storages.insert(variables[index].storage());
    }
  };
  need(read_later);
  need(backward.finite());
  for (const pb::Channel& channel : backward.sends()) need(channel.variables());

  auto must_stay = [&](const pb::Op& op) {
    const std::vector<int> outputs = outputs_of(op);
    auto is_needed = [&](int index) { return needed.contains(index); };
    auto is_changed = [&](int index) {
      return written_storages.contains(variables[index].storage());
    };
    auto is_observed = [&](int index) {
      return variables[index].kind() != pb::Variable::GRADIENT || read_storages.contains(index);
    };
    return (outputs.empty() && op.writes().empty()) || has_trait(op, ir::kTensorCollective) ||
           std::ranges::any_of(outputs, is_needed) ||
           std::ranges::any_of(inputs_of(op), is_changed) ||
           std::ranges::any_of(op.writes(), is_observed);
  };

  std::vector<bool> stays(ops.size());
  // If two tasks added to one gradient, timing would decide the order. So when an op that writes
  // one must stay, another round keeps the later ones too.
  for (bool has_changed = true; has_changed;) {
    const size_t known = needed.size();
    written_storages = changing;
    for (int i = ops.size() - 1; i >= 0; --i) {
      stays[i] = stays[i] || must_stay(ops[i]);
      if (!stays[i]) continue;
      need(inputs_of(ops[i]));
      for (const int index : ops[i].writes()) written_storages.insert(variables[index].storage());
    }
    has_changed = needed.size() > known;
  }

  Ops deferred;
  backward.clear_ops();
  for (int i = 0; i < ops.size(); ++i) {
    *(stays[i] ? backward.add_ops() : deferred.Add()) = std::move(ops[i]);
  }
  return deferred;
}

}  // namespace tugline
