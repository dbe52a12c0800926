#pragma once

#include <set>

#include "messages/task.pb.h"
#include "runtime/ir/ops.h"

/// Rewrites of one stage's bodies, which the partitioner applies because they depend on the cuts.
/// Both keep every bit. The verifier sees their results when a rank lowers its program.
namespace tugline {

/// Removes from a backward body, and returns, the ops that only lead to weight gradients. No other
/// stage waits for those, so they can run later. `changing` holds the storages that other bodies
/// may write in the meantime, and `read_later` the variables that those bodies read.
Ops take_weight_gradients(pb::Body& backward, const Variables& variables,
                          const std::set<int>& changing, const std::set<int>& read_later);

/// Activation checkpointing: the forward body drops what it would save, and the backward body
/// computes it again. Other bodies use the storages in `pinned`, and write those in `changing`.
void recompute(pb::Body& forward, pb::Body& backward, const Variables& variables,
               const std::set<int>& pinned, const std::set<int>& changing);

}  // namespace tugline
