#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "actors/job/job.h"
#include "actors/system/system.h"
#include "runtime/rank/child_process.h"
#include "runtime/transport/handshake.h"

namespace tugline {

/// Brings the other ranks to a coordinator: it opens the port, and starts them unless they start
/// apart. It owns the processes that it starts. `system` and `options` must outlive it.
class Bootstrap {
 public:
  Bootstrap(System& system, const JobOptions& options);

  /// The most descriptors that it opens.
  static int descriptors_for(const JobOptions& options);

  const Terms& terms() const { return terms_; }

  void begin(const RemoteCoordinator& coordinator);
  /// Why they will never all join. The coordinator cannot miss a node that it has not met.
  /// Call it once in each `kInterruptInterval`.
  std::optional<pb::Failure> setback();
  /// Closes the port.
  void end();

  /// Adds how a lost node ended, which only its parent can learn, and its last log lines.
  pb::Failure explain(const pb::Failure& failure, const std::vector<pb::Join>& nodes);
  /// Waits a moment for the nodes to leave by themselves, and so to have heard why.
  void await_exits();
  void kill_all() { children_.clear(); }

 private:
  void admit(Connection connection, const RemoteCoordinator& coordinator);
  void start_nodes();

  System& system_;
  const JobOptions& options_;
  Terms terms_;
  std::list<Listener> listeners_;
  /// Each with a second descriptor for the socket that CAF has.
  std::vector<Connection> connections_;
  std::list<ChildProcess> children_;
  /// By pid, the calls of `setback` since a child last ran.
  std::map<pid_t, int> idle_polls_;
};

}  // namespace tugline
