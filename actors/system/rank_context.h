#pragma once

#include <atomic>
#include <string_view>
#include <unordered_map>

#include "actors/system/compute_loop.h"
#include "actors/system/inbox.h"
#include "actors/system/post_office.h"
#include "actors/system/system.h"
#include "runtime/base/log.h"
#include "runtime/base/tracer.h"
#include "runtime/collective/rings.h"
#include "runtime/rank/sequencer.h"
#include "runtime/rank/worker.h"
#include "runtime/serving/stage_group.h"
#include "runtime/transport/peer_connector.h"

namespace tugline {

/// One rank: its compute thread, the actors on it, and what they share. Destruction ends the
/// actors. Once it has joined a job, only the compute thread touches the members.
struct RankContext {
  /// With its `System`, and before it has peers: three event loops, a doorbell and a listener, and
  /// some for the files that it reads. CAF exits the process if it gets none, so ask beforehand.
  static constexpr int kDescriptors = 14;

  RankContext(System& system, RemoteCoordinator coordinator, Terms terms);
  RankContext(const RankContext&) = delete;
  RankContext& operator=(const RankContext&) = delete;
  ~RankContext();

  /// Halts this rank and tells the coordinator that round `ticket` has failed, and why.
  void report(std::string_view actor, uint64_t ticket, pb::Failure failure);

  /// Null on the CPU.
  GpuSequencer* sequencer() const { return worker ? worker->sequencer() : nullptr; }

  /// From another thread, between runs: calls `work` on the compute thread.
  void visit(const std::function<void(Worker&)>& work);
  /// From any thread: the job is over. Kernels stop, and the rank's caller learns the cause.
  void end(const pb::Failure& cause);

  System& system;
  const RemoteCoordinator coordinator;
  PeerConnector connector;
  std::atomic<bool> stopping = false;
  StageGroup group{stopping};
  Rings rings;
  Inbox inbox;
  PostOffice post{system};

  int rank = log::kNoRank;
  /// Of the latest command. Whatever has an earlier one is stale.
  uint64_t ticket = 0;
  /// Both by rank.
  std::vector<pb::Join> nodes;
  Links links;
  std::unique_ptr<Worker> worker;
  struct Task {
    std::string name;
    int rank;
    /// Only for the tasks of this rank.
    Interceptor interceptor = {};
  };
  /// Of the whole graph, by id.
  std::unordered_map<int64_t, Task> tasks;
  Tracer tracer;
  /// From the rank's own caller, for a run that comes without feeds.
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
