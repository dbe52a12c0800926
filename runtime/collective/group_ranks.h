#pragma once

#include <set>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/collective/device_mesh.h"

/// The groups that `plan.rank()` belongs to. Each list of ranks is sorted, and includes that rank.
namespace tugline {

/// Returns the rank's group along one axis of the job's mesh.
std::vector<int> group_ranks(const pb::Connect& plan, DeviceMesh::Axis axis);
/// Returns all ranks that have a click-through worker, if this one has.
std::vector<int> worker_ranks(const pb::Connect& plan);

/// Returns the other members of its replica, tensor-parallel and worker groups. No two of those
/// groups have a second rank in common.
std::set<int> collective_peers(const pb::Connect& plan);

}  // namespace tugline
