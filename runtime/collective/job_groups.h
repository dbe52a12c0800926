#pragma once

#include <atomic>
#include <chrono>
#include <memory>

#include "messages/cluster.pb.h"
#include "runtime/collective/reducer.h"
#include "runtime/transport/link.h"

/// The groups that a job's ranks form as they connect, while their links carry nothing else.
namespace tugline {

/// Waits for the rank's counterparts in the other replicas.
std::unique_ptr<Reducer> join_replica_group(const pb::Connect& plan, const Links& links,
                                            const std::atomic<bool>& stop);

/// Waits for the ranks that share its stage.
std::unique_ptr<Communicator> join_stage_group(const pb::Connect& plan, const Links& links,
                                               const std::atomic<bool>& stop);

/// How long the coordinator may take to learn that a node is lost.
std::chrono::duration<double> time_to_learn_of_a_loss(const pb::Connect& plan);

/// A collective also fails when a peer is lost, which is then the cause to report. This throws
/// CANCELLED if the job ends within `patience`.
void wait_for_a_better_cause(const std::atomic<bool>& stop, std::chrono::duration<double> patience);

}  // namespace tugline
