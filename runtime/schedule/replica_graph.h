#pragma once

#include <cstdint>

#include "messages/task.pb.h"

namespace tugline {

/// The id that a pipeline's task has in a replica.
int64_t task_in_replica(int64_t task, int replica);

/// Copies of a `pipeline_graph` of so many ranks, one after another, that commit together.
///
/// When a replica's passes are over, its `passed` task fires, and then a `reduce` task on each of
/// its ranks. All of those lead to the one `agree` task on rank 0, which lets every `commit` fire.
pb::TaskGraph replica_graph(const pb::TaskGraph& pipeline, int ranks, int replicas);

/// The first replica's task that fires on `rank` when its gradients are summed over the replicas.
int64_t reduce_task(int rank);

}  // namespace tugline
