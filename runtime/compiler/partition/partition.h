#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/compiler/cost/cost.h"

namespace tugline {

/// The stage that holds each piece of state, by name.
using Owners = std::map<std::string, int>;

/// The positions at which stages 1, 2, ... begin. They never fall; equal ones leave a stage empty.
using Cuts = std::vector<int>;

int stage_at(const Cuts& cuts, int position);

/// The cuts that make the slowest stage fastest under the cost model. State that has an owner is
/// first used on that stage or, if the program's order rules that out, on a later one.
/// The optimiser's work is spread over `micro_batches`.
Cuts balanced_cuts(const pb::Program& program, int stages, const Owners& owners,
                   int micro_batches = 1, Processor processor = Processor::kCpu);

/// Cuts before the first call of each of `modules`, or of a module within it, moved only where
/// `owners` demand it. Throws a CONFIG error if one is not called, or not in that order.
Cuts named_cuts(const pb::Program& program, const std::vector<std::string>& modules,
                const Owners& owners);

}  // namespace tugline
