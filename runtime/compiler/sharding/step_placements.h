#pragma once

#include <map>
#include <set>
#include <vector>

#include "runtime/compiler/sharding/analysis.h"
#include "runtime/compiler/sharding/rank_shard.h"
#include "runtime/compiler/sharding/shard.h"

namespace tugline::sharding {

/// How one op of a training step runs. What it does not list is replicated.
struct OpPlacements {
  enum class Form : uint8_t {
    /// The op itself runs on the shards, with smaller sizes in its arguments.
    kPlain,
    /// It draws the numbers of the whole tensor, and each rank keeps its own.
    kWholeDraw,
    /// It adds partial sums, perhaps to replicated terms. Those wait for the all-reduce.
    kSumOfPartials,
    /// A matmul or convolution sums over the shards, and its bias is added after the all-reduce.
    kBiasAfterSum,
    /// An embedding, or its backward op, has only some rows of the table.
    kLookup,
    /// It returns the size of the sharded dimension.
    kSize,
    /// A log-softmax, a likelihood loss or a backward op of theirs has only some of the classes.
    kLoss,
    /// The backward op of a slice of the sharded dimension.
    kSliceBackward,
  };
  struct Input {
    int argument;
    /// Its index in that argument's list, or -1.
    int item;
    ir::Placement placement;
  };

  Form form = Form::kPlain;
  /// What the op needs, and by variable what it gives. Either may differ from what the ranks hold.
  std::vector<Input> inputs = {};
  std::map<int, ir::Placement> outputs = {};
};

/// Says how every value of a training step is divided. It is the same on all ranks.
struct StepPlacements {
  /// The `origin` of a sharded placement is an index into this, which has an entry for each rank.
  std::vector<std::vector<RankShard>> shards;
  /// By variable, what the ranks hold.
  std::vector<ir::Placement> held;
  std::vector<OpPlacements> ops;
  /// Sharded state that the step changes through a view that cannot be sharded. If there is any,
  /// the placements are not valid, and the step must work on a copy of that state.
  std::set<int> state_to_copy;
};

/// Whether two sharded placements of one tensor give each rank the same elements.
bool is_same_split(const ir::Placement& one, const ir::Placement& other);

/// Propagates the placements of the state through the forward and the backward pass. It works for
/// any `slices`, because an op that cannot use a shard gets the whole tensor.
StepPlacements place_step(const Analysis& analysis, const StateSlices& slices);

}  // namespace tugline::sharding
