#pragma once

#include <cstdint>

#include "messages/task.pb.h"
#include "runtime/collective/device_mesh.h"

namespace tugline {

/// Returns the id that a pipeline's task has in a replica.
int64_t task_in_replica(int64_t task, int replica);

/// Copies a `pipeline_graph` for each of the mesh's replicas, so that all commit together.
///
/// When a replica's passes are over, its `passed` task fires, and then a `reduce` task on each of
/// its ranks. All of those lead to the one `agree` task on rank 0, which lets every `commit` fire.
pb::TaskGraph replica_graph(const pb::TaskGraph& pipeline, const DeviceMesh& mesh);

/// Returns the first replica's task that fires on `rank` once its gradients are all-reduced.
int64_t reduce_task(int rank);

}  // namespace tugline
