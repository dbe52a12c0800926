#pragma once

#include <utility>
#include <vector>

#include "runtime/compiler/sharding/axes.h"
#include "runtime/ir/builder.h"

namespace tugline::sharding {

/// A rank's units of each block of a sharded dimension: from `begin` up to `end`, out of `units`.
struct RankShard {
  static RankShard of(int64_t units, int degree, int rank);

  int64_t scale(int64_t size) const { return size / units * (end - begin); }
  /// Returns its ranges of `repeats` periods of the placement, the first of which is at `offset`.
  std::vector<ir::Range> ranges(const ir::Placement& placement, int64_t repeats,
                                int64_t offset) const;
  /// Returns the begins and ends of its ranges of one period.
  std::vector<int64_t> bounds(const ir::Placement& placement) const;

  /// Scales the size arguments of an op whose results are sharded on `dim`. The op still names the
  /// unsharded `variables`. The builder gets the arithmetic for a dynamic size.
  void scale_arguments(ir::Builder& builder, pb::Op& op, const Axes& axes,
                       const Variables& variables, int dim) const;
  /// Appends the op that takes `own` out of `whole`. It is a view if it can be, and `may_alias`.
  void take(ir::Builder& builder, ir::Var whole, const ir::Placement& placement, ir::Var own,
            bool may_alias = true) const;
  /// Appends the op that finds `ids` in this shard of an embedding of `count` rows. Returns their
  /// indices in it, and a mask of the ids that other ranks hold.
  std::pair<ir::Var, ir::Var> local_ids(ir::Builder& builder, ir::Var ids, int64_t count) const;

  int64_t begin;
  int64_t end;
  int64_t units;
};

/// Returns the place among an op's arguments that holds the input.
pb::Value& place_of(const Operand& input, pb::Op& op);

}  // namespace tugline::sharding
