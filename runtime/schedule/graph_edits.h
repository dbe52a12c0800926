#pragma once

#include "runtime/schedule/pipeline_graph.h"

/// Applies a user's edits to a pipeline's graph. Each task's `part` names what it runs. Ranks,
/// buffers and priorities may change, and tasks and edges may be added. An edit that would change
/// the step's result is a CONFIG error.
namespace tugline {

Layout layout_of_edited(const pb::TaskGraph& edited, int ranks);

/// Returns `generated` with the edits. For a short batch it has fewer micro-steps than `edited`.
pb::TaskGraph apply_edits(const pb::TaskGraph& generated, const pb::TaskGraph& edited,
                          const Dependencies& dependencies);

}  // namespace tugline
