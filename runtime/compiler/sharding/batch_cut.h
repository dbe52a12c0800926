#pragma once

#include <string>
#include <vector>

#include "runtime/compiler/sharding/batch_axis.h"

namespace tugline::sharding {

/// A variable that micro-batches compute, and that the tail needs for the whole batch.
struct Join {
  int variable;
  /// Shards are concatenated, and partial values reduced. Any copy of a replicated one will do.
  ir::Placement placement;
  /// The value is partial, and can also be computed from the batch without any stage.
  bool is_early;
  /// The tail changes it in place.
  bool is_overwritten;
};

/// A forward pass as a body, which micro-batches run, and a tail, which runs once.
struct BatchCut {
  /// If no such cut exists or pays, these give the reason and the op.
  std::string obstacle = {};
  int obstacle_op = -1;

  std::vector<Join> joins = {};
  /// The tail's ops, and the ops that compute early values.
  std::vector<int> tail = {};
  std::vector<int> early = {};
  /// The ops that write a buffer, and those that draw the same numbers in each micro-batch.
  std::vector<int> statistics = {};
  std::vector<int> drawn_once = {};
  /// The NLL losses whose mean is over the targets that count.
  std::vector<int> nll_losses = {};
  /// The early sums that the tail only divides by.
  std::vector<int> denominators = {};
  /// For each fetch, whether it is linear in the other sums and means, and reads no row.
  std::vector<bool> is_linear = {};
  /// The first op that makes the first fetch non-linear, or -1.
  int mixing_op = -1;
};

BatchCut cut_batch(const pb::Program& program, const BatchQuery& query);

}  // namespace tugline::sharding
