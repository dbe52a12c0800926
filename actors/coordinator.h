#pragma once

#include "actors/protocol.h"
#include "actors/system/job_options.h"

namespace tugline {

/// The actor that admits the job's nodes, runs one round of commands at a time, and fails every
/// round from the moment a node dies or misses its heartbeats. Until all have joined, a node of a
/// cluster may also leave again. It must be sent rank 0's `Join` first, and its message bus before
/// the first round. It calls `on_failure` with the cause that ends the job.
Coordinator spawn_coordinator(caf::actor_system& system, const JobOptions& options,
                              std::function<void(const pb::Failure&)> on_failure);

}  // namespace tugline
