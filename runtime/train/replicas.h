#pragma once

#include <map>
#include <string>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/ir/builder.h"
#include "runtime/train/state_placement.h"

/// Data parallelism: the ops by which a pass shares its gradients and weights with the replicas.
namespace tugline {

/// An op's demand on the replica axis. The variable has the name of the state that the collective
/// works on, and the sizes and strides of all rows.
struct ReplicaUse {
  pb::Bucket::Kind kind;
  std::string parameter;
  pb::Variable variable;
};

struct ReplicaUses {
  /// By task, in the order of its ops. The buffers that a forward pass writes come last.
  std::map<int64_t, std::vector<ReplicaUse>> of_tasks;
  /// One replica's bits need all of a micro-batch to be done before the next begins.
  bool is_sequential = false;
};

/// Returns the variable that holds all rows of a weight while it is gathered.
std::string gathered_name(const std::string& parameter);
/// Returns the variable with one replica's number of rows.
pb::Variable shard_variable(pb::Variable whole, ir::Range rows);
/// Returns the rows of a parameter that a replica has.
ir::Range rows_in_replica(const pb::Variable& parameter, const StatePlacement& placement,
                          int replica);
/// Appends the op that fills `whole`, and returns its use.
ReplicaUse add_gather_op(ir::Builder& builder, ir::Var whole, const pb::Variable& parameter,
                         const StatePlacement& placement);

/// Rewrites one rank's passes. Each gradient becomes a temporary that goes to the replicas after
/// its last use, and each divided weight is gathered around its uses in each task. Shards get the
/// first replica's sizes. `is_own` says whether a weight is this rank's, and not sent to it.
void shard_over_replicas(pb::RankProgram& program, const StatePlacement& placement, bool is_exact,
                         const std::function<bool(const std::string&)>& is_own, ReplicaUses& uses);

/// Gives the program's tasks the ids that they have in that copy of the pipeline.
pb::RankProgram in_copy(pb::RankProgram program, const DeviceMesh& mesh, DeviceMesh::Coordinate at);

}  // namespace tugline
