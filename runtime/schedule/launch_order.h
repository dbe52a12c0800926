#pragma once

#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "messages/task.pb.h"

namespace tugline {

/// One operation that a rank enqueues on its device.
struct Launch {
  enum class Kind { kFire, kSend, kReceive };

  Kind kind;
  /// The task that fires, or that sends the message.
  int64_t task = 0;
  int scope = 0;
  /// For a transfer: the task that receives the message, and the other rank.
  int64_t target = 0;
  int peer = -1;
  bool runs_ops = false;
};

/// Whether the graph is neither persistent nor has a loop.
bool has_fixed_order(const pb::TaskGraph& graph);

/// Returns the source and target of every edge between two ranks.
std::set<std::pair<int64_t, int64_t>> crossing_edges(const pb::TaskGraph& graph);

/// Returns a nominal duration for each task, relative to a forward pass.
std::vector<double> nominal_seconds(const pb::TaskGraph& graph);

/// Returns a fixed order of launches for each rank, for a transport such as NCCL that matches by
/// order and not by tag, and whose send may block until its receive. Each communicator sees the
/// launches for its peer in this order.
///
/// All ranks' orders come from one global sequence, in which a send and its receive are one entry.
/// The earliest entry that has not run is therefore next on every rank that it needs, and no run
/// can deadlock, even if every launch blocks its whole rank. The copies of a pipeline in a mesh get
/// the same order, so their firings may wait for each other in collectives.
///
/// `graph` must come from `checked_graph`. `channels` are the pairs of tasks between which tensors
/// cross; other messages and all credits go over the message bus. `seconds`, as for a `Simulation`,
/// must be the same on all ranks. Throws a CONFIG error for a persistent graph or one with a loop,
/// whose order depends on the data.
std::vector<std::vector<Launch>> launch_order(const pb::TaskGraph& graph,
                                              const std::set<std::pair<int64_t, int64_t>>& channels,
                                              const std::vector<double>& seconds);

/// Returns the firings among a rank's launches, for nominal durations.
std::vector<Launch> firing_order(const pb::TaskGraph& graph, int rank);

}  // namespace tugline
