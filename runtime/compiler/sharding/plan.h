#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/compiler/sharding/analysis.h"

namespace tugline::sharding {

/// A replicated input of which an op needs only a shard.
struct ShardedInput {
  /// Its index among the inputs of the op's `Axes`.
  int input;
  ir::Placement placement;
  /// Without a source, the shard is sliced out at run time.
  std::optional<ShardSource> source;
};

/// An op that works on shards.
struct ShardedOp {
  /// What makes its result replicated: it is partial before an all-reduce, and otherwise sharded.
  enum class Collective : uint8_t { kNone, kAllReduce, kAllGather };
  /// The origin of its placements.
  int origin;
  Collective collective = Collective::kNone;
  std::vector<ShardedInput> inputs = {};
};

/// Says what is sharded, and how. It is the same on all ranks.
struct Plan {
  /// Each variable is replicated or sharded, because a collective follows each partial result.
  std::vector<ir::Placement> placements;
  /// By op index.
  std::map<int, ShardedOp> ops = {};
  /// For each origin, the number of indivisible units, such as heads, in each block.
  std::map<int, int64_t> units = {};
  /// For each weight that a matmul or embedding could not shard, the reason.
  std::map<int, std::string> reasons = {};
};

/// What to try at a matmul or embedding that could be the origin of a sharding.
struct Strategy {
  enum class Kind : uint8_t { kShard, kShardAndGather, kReplicate };
  Kind kind = Kind::kShard;
  /// The boundaries between the blocks of a fused matmul's output features.
  std::set<int64_t> boundaries = {};
};

/// Shardings that meet in an op, and so are kept or dropped together.
struct Region {
  /// They are sorted.
  std::vector<int> origins;
  /// The greatest common divisor of all blocks.
  int64_t units = 0;
  /// Why the region cannot be sharded, or empty.
  std::string obstacle = {};
  /// The last op that reads one of its shards.
  int last_use = 0;
};

/// A plan that has not been checked yet.
struct Candidate {
  Plan plan;
  /// They are sorted by their first origins.
  std::vector<Region> regions = {};
  /// The propagation has added boundaries to a strategy, and must run again.
  bool has_new_boundaries = false;
  /// The first op that the propagation has not visited.
  int end = 0;
};

/// Shards each matmul and embedding that its strategy allows, and propagates the placements.
Candidate propagate(const Analysis& analysis, std::map<int, Strategy>& strategies);

/// The same from the op `begin` on, which no shard may cross. It stops as soon as its regions have
/// all ended, or one has an obstacle and those before it have ended.
Candidate propagate_window(const Analysis& analysis, std::map<int, Strategy>& strategies,
                           int begin);

/// Drops shardings until all that remain are correct, and worth their collectives.
Plan make_plan(const Analysis& analysis, int degree);

}  // namespace tugline::sharding
