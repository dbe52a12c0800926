#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "runtime/rpc/rank_command.h"

/// Takes a round's commands down a tree of ranks, and merges their results on the way up, so that
/// no rank has more than `kFanOut` messages to send or to take for its children.
namespace tugline {

/// A job with up to this many ranks beside rank 0 has no rank in between.
inline constexpr int kFanOut = 4;

/// The ranks from the first, which is its root, up to the second. They are consecutive, as those of
/// a host and of a replica are.
using Subtree = std::pair<int, int>;

std::vector<Subtree> children_of(Subtree tree);
/// Returns a rank's parent, if it has one, and its children.
std::vector<int> neighbours_in_tree(int rank, int ranks);

struct RelayMessage {
  int rank = 0;
  pb::Relay relay;
  BundlePtr bundle;
};

/// Whether it is a round of each step, and has a command for every rank.
bool is_relayed(const RankCommands& commands, int ranks);
/// Returns rank 0's message.
RelayMessage relay_of(RankCommands commands, int ranks, uint64_t round_id);

/// What a rank makes of its message.
struct RelayParts {
  RankCommand own;
  std::vector<RelayMessage> children;
};
RelayParts split_relay(const RelayMessage& message);

struct RankResult {
  pb::CommandResult result;
  BundlePtr bundle;
};

/// Collects the results of a rank and its children in one round.
class ResultMerger {
 public:
  ResultMerger(uint64_t round_id, const RelayParts& parts);

  uint64_t round_id() const { return merged_.result.round_id(); }

  /// Returns the subtree's result once the last has come.
  std::optional<RankResult> add(RankResult own_or_merged);

 private:
  std::vector<int> awaited_;
  RankResult merged_;
};

/// Returns the results of single ranks that have tensors or events.
std::vector<RankResult> unmerge(RankResult own_or_merged);

}  // namespace tugline
