#pragma once

#include <vector>

#include "messages/envelope.pb.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// A command for one rank.
struct RankCommand {
  int rank = 0;
  pb::Command command;
  BundlePtr bundle;
  /// In a round that is relayed, so many ranks from `rank` on get the same.
  int count = 1;
};

/// A round of commands, at most one for each rank.
using RankCommands = std::vector<RankCommand>;

}  // namespace tugline
