#pragma once

#include <vector>

#include "messages/task.pb.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// Rewrites all the programs that a rank will ever run on `state`, which none of them changes. It
/// may pack weights, add entries to the state and erase some, and round differently.
///
/// Each has one body, whose frees are not planned yet. Their feeds and fetches keep their order,
/// and fetches their strides.
void freeze(std::vector<pb::RankProgram>& programs, State& state);

}  // namespace tugline
