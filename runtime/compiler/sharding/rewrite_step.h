#pragma once

#include "runtime/compiler/sharding/step_placements.h"

namespace tugline::sharding {

/// Returns one rank's training step, with the collectives that the placements call for.
pb::Program rewrite_step(const Analysis& analysis, const StepPlacements& placements, int rank);

/// Makes a sharded log-softmax and its likelihood loss one op, and their backward ops another. The
/// step then has one collective for the loss, and keeps no log-probabilities.
void fuse_sharded_losses(ir::MutableGraph& graph);

}  // namespace tugline::sharding
