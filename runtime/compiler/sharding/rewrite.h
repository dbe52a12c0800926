#pragma once

#include "runtime/compiler/sharding/plan.h"
#include "runtime/compiler/sharding/shard.h"

namespace tugline::sharding {

/// Returns one rank's program. It still has the ops and variables that are no longer needed.
ShardedProgram rewrite(const Analysis& analysis, const Plan& plan, int degree, int rank);

}  // namespace tugline::sharding
