#pragma once

#include <atomic>
#include <string_view>
#include <unordered_map>

#include "actors/system/call_result_slot.h"
#include "actors/system/compute_loop.h"
#include "actors/system/service_host.h"
#include "actors/system/system.h"
#include "runtime/base/log.h"
#include "runtime/base/tracer.h"
#include "runtime/collective/communicator_registry.h"
#include "runtime/rank/rank_state.h"
#include "runtime/rank/sequencer.h"
#include "runtime/serving/stage_group.h"
#include "runtime/transport/peer_connector.h"

namespace tugline {

/// One rank: its compute thread, the actors on it, and what they share. Destruction ends the
/// actors. Once it has joined a job, only the compute thread touches the members.
struct RankContext {
  /// The descriptors of a rank and its `System` before it has peers: three event loops, a doorbell,
  /// a listener and some files. CAF exits the process if it gets none, so check beforehand.
  static constexpr int kDescriptors = 14;

  RankContext(System& system, RemoteCoordinator coordinator, HandshakeOptions handshake);
  RankContext(const RankContext&) = delete;
  RankContext& operator=(const RankContext&) = delete;
  ~RankContext();

  /// Halts this rank and tells the coordinator that a round has failed, and why.
  void report(std::string_view actor, uint64_t failed_round, pb::Failure failure);

  /// Null on the CPU.
  GpuSequencer* sequencer() const { return state ? state->sequencer() : nullptr; }

  /// From another thread, between runs: calls `work` on the compute thread.
  void with_state(const std::function<void(RankState&)>& work);
  /// From any thread: the job is over. Kernels stop, and the rank's caller learns the cause.
  void end(const pb::Failure& cause);

  System& system;
  const RemoteCoordinator coordinator;
  PeerConnector connector;
  std::atomic<bool> stopping = false;
  StageGroup group{stopping};
  CommunicatorRegistry rings;
  CallResultSlot call_result;
  ServiceHost services;

  int rank = log::kNoRank;
  /// The round of the latest command. Messages of earlier rounds are stale.
  uint64_t round_id = 0;
  /// Both by rank.
  std::vector<pb::Join> nodes;
  Links links;
  std::unique_ptr<RankState> state;
  struct Task {
    std::string name;
    int rank;
    /// It is null for the tasks of other ranks.
    Interceptor interceptor = {};
  };
  /// All tasks of the graph, by id.
  std::unordered_map<int64_t, Task> tasks;
  Tracer tracer;
  /// The feeds of the rank's own caller, for a run command that brings none.
  BundlePtr staged_feeds;

  MessageBus bus;
  Carrier carrier;
  // Declared last so that its thread has ended before anything above is destroyed.
  ComputeLoop loop;
};

MessageBus spawn_message_bus(RankContext& context);
Carrier spawn_carrier(RankContext& context);
/// For the task with the index `listed`. `graph` holds at least its own edges.
Interceptor spawn_interceptor(RankContext& context, int listed, const pb::TaskGraph& graph);

}  // namespace tugline
