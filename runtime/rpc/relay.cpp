#include "runtime/rpc/relay.h"

#include <algorithm>
#include <span>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

/// Returns the next tensors of a bundle, and advances `taken`.
std::span<const at::Tensor> next_tensors(const BundlePtr& bundle, size_t& taken, int count) {
  if (count == 0) return {};
  TUGLINE_CHECK(count > 0 && bundle != nullptr && taken + count <= bundle->tensors.size(),
                "a relayed message lacks some of its tensors");
  return std::span(bundle->tensors).subspan(std::exchange(taken, taken + count), count);
}

void append_tensors(BundlePtr& bundle, std::span<const at::Tensor> tensors) {
  if (!bundle) bundle = make_bundle({});
  bundle->tensors.insert(bundle->tensors.end(), tensors.begin(), tensors.end());
}

bool reaches(const auto& ranks, Subtree tree) {
  return ranks.first_rank() < tree.second && tree.first < ranks.end_rank();
}

RelayMessage relay_for(Subtree child, const RelayMessage& message) {
  RelayMessage part{child.first, {}, nullptr};
  part.relay.set_round_id(message.relay.round_id());
  part.relay.set_end_rank(child.second);
  for (const pb::Relay::Commands& commands : message.relay.commands()) {
    if (reaches(commands, child)) *part.relay.add_commands() = commands;
  }
  size_t taken = 0;
  for (const pb::Relay::Tensors& each : message.relay.tensors()) {
    const auto tensors = next_tensors(message.bundle, taken, each.count());
    if (!reaches(each, child)) continue;
    *part.relay.add_tensors() = each;
    append_tensors(part.bundle, tensors);
    // This rank's own ops may write to those feeds while they are on their way.
    part.bundle->may_change |= reaches(each, {message.rank, message.rank + 1});
  }
  return part;
}

}  // namespace

std::vector<Subtree> children_of(Subtree tree) {
  const int others = tree.second - tree.first - 1;
  const int count = std::min(others, kFanOut);
  std::vector<Subtree> children;
  for (int i = 0, first = tree.first + 1; i < count; ++i) {
    children.emplace_back(first, first + others / count + (i < others % count ? 1 : 0));
    first = children.back().second;
  }
  return children;
}

std::vector<int> neighbours_in_tree(int rank, int ranks) {
  std::vector<int> neighbours;
  Subtree tree{0, ranks};
  while (tree.first != rank) {
    neighbours = {tree.first};
    const std::vector<Subtree> children = children_of(tree);
    tree = *std::ranges::find_if(children, [&](Subtree child) { return rank < child.second; });
  }
  for (const Subtree& child : children_of(tree)) neighbours.push_back(child.first);
  return neighbours;
}

bool is_relayed(const RankCommands& commands, int ranks) {
  for (const RankCommand& each : commands) {
    const pb::Command& command = each.command;
    if (!(command.has_run() || command.has_finish() || command.has_load_feeds())) return false;
    ranks -= each.count;
  }
  return ranks == 0;
}

RelayMessage relay_of(RankCommands commands, int ranks, uint64_t round_id) {
  RelayMessage message;
  message.relay.set_round_id(round_id);
  message.relay.set_end_rank(ranks);
  for (RankCommand& each : commands) {
    auto address = [&](auto* entry) {
      entry->set_first_rank(each.rank);
      entry->set_end_rank(each.rank + each.count);
      return entry;
    };
    *address(message.relay.add_commands())->mutable_command() = std::move(each.command);
    if (!each.bundle) continue;
    address(message.relay.add_tensors())->set_count(static_cast<int>(each.bundle->tensors.size()));
    append_tensors(message.bundle, each.bundle->tensors);
  }
  return message;
}

RelayParts split_relay(const RelayMessage& message) {
  RelayMessage own = relay_for({message.rank, message.rank + 1}, message);
  TUGLINE_CHECK(own.relay.commands_size() == 1, "a relay has no command for rank ", message.rank);
  RelayParts parts;
  parts.own = {message.rank, std::move(*own.relay.mutable_commands(0)->mutable_command()),
               std::move(own.bundle)};
  parts.own.command.set_round_id(message.relay.round_id());
  for (const Subtree& child : children_of({message.rank, message.relay.end_rank()}))
    parts.children.push_back(relay_for(child, message));
  return parts;
}

ResultMerger::ResultMerger(uint64_t round_id, const RelayParts& parts) : awaited_{parts.own.rank} {
  for (const RelayMessage& child : parts.children) awaited_.push_back(child.rank);
  merged_.result.set_round_id(round_id);
  merged_.result.set_rank(parts.own.rank);
}

std::optional<RankResult> ResultMerger::add(RankResult own_or_merged) {
  if (std::erase(awaited_, own_or_merged.result.rank()) == 0) return std::nullopt;
  for (auto& [result, bundle] : unmerge(std::move(own_or_merged))) {
    result.set_tensor_count(bundle ? static_cast<int>(bundle->tensors.size()) : 0);
    *merged_.result.add_merged() = std::move(result);
    if (bundle) append_tensors(merged_.bundle, bundle->tensors);
  }
  if (!awaited_.empty()) return std::nullopt;
  return std::move(merged_);
}

std::vector<RankResult> unmerge(RankResult own_or_merged) {
  auto& [result, bundle] = own_or_merged;
  std::vector<RankResult> results;
  size_t taken = 0;
  for (pb::CommandResult& each : *result.mutable_merged()) {
    BundlePtr own;
    if (each.tensor_count() > 0)
      append_tensors(own, next_tensors(bundle, taken, each.tensor_count()));
    results.push_back({std::move(each), std::move(own)});
  }
  if (results.empty() && (bundle || !result.events().empty()))
    results.push_back(std::move(own_or_merged));
  return results;
}

}  // namespace tugline
