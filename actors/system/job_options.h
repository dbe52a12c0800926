#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace tugline {

/// How often a wait calls `check_interrupt`.
inline constexpr std::chrono::milliseconds kInterruptInterval{50};

struct JobOptions {
  int ranks = 1;
  /// The data-parallel degree. Each replica has consecutive ranks.
  int replicas = 1;
  /// The tensor-parallel degree. The ranks of a stage are consecutive.
  int group_size = 1;
  /// How many ranks, from rank 0 on, have a click-through worker.
  int workers = 0;
  /// The intra-op threads of each rank. With 0, the ranks of a machine divide its cores.
  int threads = 0;
  /// The GPU of each machine's first rank. Its other ranks take the next ones.
  std::optional<int> gpu = {};
  /// A node that sends no heartbeat for this long counts as lost.
  std::chrono::duration<double> timeout{30};
  /// The path of `tugline-node`.
  std::string node_program = {};
  /// "HOST:PORT" where rank 0 waits for ranks that others start. If empty, it starts them itself.
  std::string address = {};
  /// How long such ranks wait for each other: to join, and at each call.
  std::chrono::duration<double> join_timeout{600};
  /// Each rank is a user's process with a caller of its own. They share the user's secret.
  bool ranks_are_callers = false;
  bool tls = false;
  /// If the job fails, another will replace it, so a cluster's nodes must dial again.
  bool restarts = false;
  /// After `join_timeout`, the job begins with the nodes that have joined.
  bool may_shrink = false;
  /// The ranks link at the first command, so that until then `Job::arrange` can change the mesh.
  bool links_late = false;
  /// All ranks get the fewest threads that any has, so that no op's rounding depends on its rank.
  bool equal_threads = false;
  /// Rank 0 saves on SIGTERM, so the nodes must outlive that signal.
  bool saves_on_sigterm = false;
  /// The version of the torch that Python has found. All ranks must have the same.
  std::string torch_version = {};
  /// Called now and then during a wait. It throws to interrupt, as Python does on Ctrl-C.
  std::function<void()> check_interrupt = {};

  bool starts_nodes() const { return address.empty(); }
};

}  // namespace tugline
