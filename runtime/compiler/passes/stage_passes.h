#pragma once

#include <set>

#include "messages/task.pb.h"
#include "runtime/compiler/cost/cost.h"
#include "runtime/ir/ops.h"

/// Rewrites of one stage's bodies, which the partitioner applies because they depend on the cuts.
/// They keep every bit
/// of "exact". The verifier sees their results when a rank lowers its program.
namespace tugline {

/// Removes from a backward body, and returns, the ops that only lead to weight gradients. No other
/// stage waits for those, so they can run later. `changing` holds the storages that other bodies
/// may write in the meantime, and `read_later` the variables that those bodies read.
Ops take_weight_gradients(pb::Body& backward, const Variables& variables,
                          const std::set<int>& changing, const std::set<int>& read_later);

/// Has each `ir::kHeadLossOp` add to the weight's gradient itself, if that is summed on its stage.
void accumulate_in_head(pb::Body& backward, const Variables& variables);

/// Returns the bytes of the temporaries that a forward body saves for its backward body.
int64_t saved_bytes(const pb::Body& forward, const pb::Body& backward, const Variables& variables);

struct RecomputeOptions {
  /// Other bodies use the storages in `pinned`, and write those in `changing`.
  std::set<int> pinned = {};
  std::set<int> changing = {};
  /// Unless it is 0, only what brings `saved_bytes` down to this in the least time is recomputed.
  int64_t budget_bytes = 0;
  Processor processor = Processor::kCpu;
};

/// Activation checkpointing: the forward body drops what it would save, and the backward body
/// computes it again.
void recompute(pb::Body& forward, pb::Body& backward, const Variables& variables,
               const RecomputeOptions& options);

}  // namespace tugline
