#pragma once

#include "runtime/compiler/sharding/plan.h"
#include "runtime/compiler/sharding/shard.h"

namespace tugline::sharding {

/// One rank's program and parts. The ops and variables that it no longer needs are still there.
ShardedProgram rewrite(const Graph& graph, const Plan& plan, int degree, int rank);

}  // namespace tugline::sharding
