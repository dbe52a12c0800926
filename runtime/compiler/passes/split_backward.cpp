#include <algorithm>
#include <set>

#include "runtime/compiler/passes/rewrites.h"
#include "runtime/ir/ops.h"

namespace tugline {
namespace {

/// The one op that makes the gradients of both an input and a weight becomes two, as it is inside.
Ops with_convolutions_split(const Ops& ops) {
  Ops split;
  for (const pb::Op& op : ops) {
    *split.Add() = op;
    if (op.type() != "aten::convolution_backward" || !op.results(0).has_variable() ||
        !op.results(1).has_variable()) {
      continue;
    }
    auto forgo = [](pb::Op& half, int result) {
      half.mutable_results(result)->Clear();
      half.mutable_arguments()->rbegin()->mutable_list()->mutable_items(result)->set_boolean(false);
    };
    forgo(*split.rbegin(), 1);
    forgo(*split.rbegin(), 2);
    forgo(*split.Add() = op, 0);
  }
  return split;
}

}  // namespace

Ops take_weight_gradients(pb::Body& backward, const Variables& variables,
                          const std::set<int>& changing, const std::set<int>& read_later) {
  Ops ops = with_convolutions_split(backward.ops());

  // What the ops that stay, from here to the end, read and write.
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
  for (const pb::Channel& channel : backward.sends()) need(channel.variables());

  auto must_stay = [&](const pb::Op& op) {
    const std::vector<int> outputs = outputs_of(op);
    auto is_needed = [&](int index) { return needed.contains(index); };
    auto is_changed = [&](int index) {
      return written_storages.contains(variables[index].storage());
    };
    auto is_seen = [&](int index) {
      return variables[index].kind() != pb::Variable::GRADIENT || read_storages.contains(index);
    };
    return (outputs.empty() && op.writes().empty()) || std::ranges::any_of(outputs, is_needed) ||
           std::ranges::any_of(inputs_of(op), is_changed) ||
           std::ranges::any_of(op.writes(), is_seen);
  };

  std::vector<bool> stays(ops.size());
  // If two tasks added to one gradient, timing would decide the order. So when an op that writes
  // one must stay, another round keeps the later ones too.
  for (bool goes_on = true; goes_on;) {
    const size_t known = needed.size();
    written_storages = changing;
    for (int i = ops.size() - 1; i >= 0; --i) {
      stays[i] = stays[i] || must_stay(ops[i]);
      if (!stays[i]) continue;
      need(inputs_of(ops[i]));
      for (const int index : ops[i].writes()) written_storages.insert(variables[index].storage());
    }
    goes_on = needed.size() > known;
  }

  Ops deferred;
  backward.clear_ops();
  for (int i = 0; i < ops.size(); ++i) {
    *(stays[i] ? backward.add_ops() : deferred.Add()) = std::move(ops[i]);
  }
  return deferred;
}

}  // namespace tugline
