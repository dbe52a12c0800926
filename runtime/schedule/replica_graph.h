#pragma once

#include <cstdint>

#include "messages/task.pb.h"
#include "runtime/collective/device_mesh.h"

namespace tugline {

/// Returns the id that a pipeline's task has in its copy for that replica and tensor rank.
int64_t task_in_copy(int64_t task, const DeviceMesh& mesh, DeviceMesh::Coordinate at);

/// Copies a `pipeline_graph` for each replica and tensor rank, so that all commit together.
///
/// When a copy's passes are over, its `passed` task fires, and then a `reduce` task on each of its
/// ranks. Those lead up a tree of `agree` tasks to rank 0's, whose decision goes down a tree of the
/// copies' `commit` tasks.
pb::TaskGraph replica_graph(const pb::TaskGraph& pipeline, const DeviceMesh& mesh);

/// Returns the pipeline's task that fires on `rank` once its gradients are summed over replicas.
int64_t reduce_task(int rank);
bool is_reduce_task(int64_t task);

}  // namespace tugline
