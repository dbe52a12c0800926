#pragma once

#include <vector>

#include "messages/fleet.pb.h"

namespace tugline {

/// Joins what the callers of `init` have declared into one checked graph: one caller for all ranks,
/// or one for each. Throws a CONFIG error where they disagree, or as `checked_graph` does.
pb::TaskGraph declared_graph(const std::vector<pb::CarrierSpec>& specs, int ranks);

/// The default number of ranks: as many as the caller's tasks name without a gap.
int ranks_named_by(const pb::CarrierSpec& spec);

}  // namespace tugline
