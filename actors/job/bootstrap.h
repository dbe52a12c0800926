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

/// Opens the coordinator's port, and starts the other ranks unless a cluster or a launcher does. It
/// owns the processes that it starts. `system` and `options` must outlive it.
class Bootstrap {
 public:
  Bootstrap(System& system, const JobOptions& options);

  /// The most descriptors that it opens.
  static int descriptors_for(const JobOptions& options);

  const HandshakeOptions& handshake() const { return handshake_; }

  void begin(const RemoteCoordinator& coordinator);
  /// Returns the failure that prevents start-up, if there is one. The coordinator cannot detect the
  /// loss of a node that has not joined.
  /// Call it once in each `kInterruptInterval`.
  std::optional<pb::Failure> startup_failure();
  /// Closes the port.
  void end();

  /// Adds how a lost node ended, which only its parent can learn, and its last log lines.
  pb::Failure explain(const pb::Failure& failure, const std::vector<pb::Join>& nodes);
  /// Waits briefly for the nodes to exit by themselves, so that they learn why the job ended.
  void await_exits();
  void kill_all() { children_.clear(); }

 private:
  void admit(Connection connection, const RemoteCoordinator& coordinator);
  void start_nodes();

  System& system_;
  const JobOptions& options_;
  HandshakeOptions handshake_;
  std::list<Listener> listeners_;
  /// Each holds a duplicate of the socket that CAF owns.
  std::vector<Connection> connections_;
  std::list<ChildProcess> children_;
  /// By pid, the calls of `startup_failure` since a child last ran.
  std::map<pid_t, int> idle_polls_;
};

}  // namespace tugline
