#pragma once

#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "messages/task.pb.h"

namespace tugline {

/// One thing that a rank puts on its device.
struct Launch {
  enum class Kind {
    kFire,
    kSend,
    kReceive,
    /// All of the rank's buckets, in their order, with its replicas.
    kReduce,
  };

  Kind kind;
  /// The task that fires, or whose token crosses.
  int64_t task = 0;
  int scope = 0;
  /// Of a transfer: the task that the token is for, and the other rank.
  int64_t target = 0;
  int peer = -1;
};

/// Whether it neither stands nor loops.
bool has_fixed_order(const pb::TaskGraph& graph);

/// The ends of all edges between two ranks.
std::set<std::pair<int64_t, int64_t>> crossing_edges(const pb::TaskGraph& graph);

/// For each task, the time that such a task takes beside a forward pass.
std::vector<double> nominal_seconds(const pb::TaskGraph& graph);

/// By rank, a fixed order for one run, for a transport that matches by order and not by tag, and
/// whose send may wait for its receive. A communicator's order is that of the launches for its
/// peer.
///
/// All are cut from one sequence, in which a send and its receive are one entry. So the earliest
/// entry that has not run is next on each rank that it needs, and no run can stall, even if every
/// launch holds up its whole rank.
///
/// `graph` is checked. `channels` are the pairs of tasks between which tensors cross; other tokens
/// and all credits stay messages. `seconds`, as for a `Simulation`, must be the same on all ranks.
/// Throws a CONFIG error for a graph that stands or loops, since data decides its order.
std::vector<std::vector<Launch>> launch_order(const pb::TaskGraph& graph,
                                              const std::set<std::pair<int64_t, int64_t>>& channels,
                                              const std::vector<double>& seconds);

}  // namespace tugline
