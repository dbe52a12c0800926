#pragma once

#include <optional>
#include <vector>

#include "messages/cluster.pb.h"

/// Assigns ranks to nodes, and divides each machine's cores and GPUs among its ranks.
namespace tugline {

/// The index of the node that gets each rank. Nodes that have asked for theirs keep them. Otherwise
/// those of a host are neighbours, in a launcher's order or else in that of their addresses.
std::vector<int> assign_ranks(const std::vector<pb::Join>& nodes);

/// Containers often have one name. A host whose name an earlier one has is named by its address.
void disambiguate_hosts(std::vector<pb::Join>& nodes);

/// The threads that a worker on `rank` gets by default. `workers` has the rank of each one that
/// computes, this one included. It shares its cores with all that may use any of them, each quota
/// with all in that cgroup, and OMP_NUM_THREADS with those in its process.
int default_threads(const std::vector<pb::Join>& nodes, const std::vector<int>& workers, int rank);

/// With `threads` of 0, it has the default for one worker on each rank.
pb::Connect connect_plan(const std::vector<pb::Join>& nodes, int rank, int threads);

/// What a rank has of its host.
struct RankShare {
  int threads = 1;
  /// How many threads of the job take turns on each of its cores.
  double oversubscription = 1;
  int ranks_per_host = 1;
  uint64_t memory_bytes = 0;
};

/// Returns the worst of each figure among the ranks. `threads` is as for `connect_plan`.
RankShare least_share(const std::vector<pb::Join>& nodes, int threads);

/// A rank whose caller has chosen a GPU keeps it. Otherwise, if there is a `first`, each machine's
/// ranks take consecutive GPUs from that one on. Throws a CONFIG error unless all ranks have one,
/// or none.
void assign_gpus(std::vector<pb::Connect>& plans, std::optional<int> first);

/// Gives a rank's counterparts in all replicas the fewest threads that any of them has: the number
/// decides how kernels round, and their updates must agree.
void match_replicas(std::vector<pb::Connect>& plans, int replicas);

}  // namespace tugline
