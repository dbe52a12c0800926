#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "actors/system/job_options.h"
#include "runtime/base/forks.h"
#include "runtime/rpc/rank_command.h"

namespace tugline {

class RankState;
class RpcRouter;
class Scheduler;

/// Tells a launcher's nodes, which wait at `options.address`, that no job will follow. It waits
/// for them for `options.join_timeout`.
void dismiss_nodes(const JobOptions& options, bool has_failed);

/// Rank 0 with its coordinator and nodes, for a caller that wants to block. One thread uses it at a
/// time. In a forked child, closing or destroying it ends nothing, and calls throw a CONFIG error.
class Job {
 public:
  /// Returns when all nodes have joined and, unless that is deferred, are linked.
  explicit Job(JobOptions options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Ends the nodes, and kills those that do not exit at once. Only `end_trace` may follow.
  void close();

  /// As `close`, but the nodes of a cluster dial again, for the job that replaces this one.
  void close_for_restart();

  /// Gives the ranks these degrees, unless they have linked with others. Returns whether they have
  /// them now.
  bool arrange(int replicas, int group_size);
  /// Rank 0's intra-op threads, or 0 until the ranks have linked.
  int threads() const;

  /// By rank.
  const std::vector<pb::Join>& nodes() const;

  /// Waits for all the commands and returns each rank's tensors, by rank. If one fails, it aborts
  /// all ranks and throws the first cause; after a fatal one the nodes are dead, and every call
  /// throws.
  ///
  /// An interruption cancels a run that has not committed, and is thrown once that is undone. Any
  /// other round is completed, and leaves it for `throw_if_interrupted`. A second one is fatal.
  std::vector<BundlePtr> execute(RankCommands commands);

  RankCommands to_all(const pb::Command& command) const;

  /// From any thread, while `execute` waits for a persistent run: starts a scope, or ends the run.
  void admit(int scope);
  void end_persistent_run();

  /// Call it after an RPC has failed fatally. It throws the job's fuller explanation, if any.
  void throw_first_cause();

  void throw_if_interrupted();
  bool has_ended() const;

  /// Sends commands that have no result. If the job has ended, the next call says so.
  void send_one_way(RankCommands commands);
  /// Waits for a request from the caller of each other rank. An interruption ends the job.
  std::vector<pb::Request> gather();
  /// Calls `work` with rank 0's state, on its compute thread.
  void with_state(const std::function<void(RankState&)>& work);

  /// Rank 0's router. Any thread may use it.
  RpcRouter& rpc();
  /// Gives rank 0's stage, and the other ranks' callers, the scheduler of a served model.
  void set_scheduler(const std::shared_ptr<Scheduler>& scheduler);

  /// In a forked child: takes over rank 0's table shards from its copy of a job of the parent's.
  /// They must have been idle at the fork. Their pages stay shared until someone writes to them.
  void adopt_table_shards(Job& inherited);

  /// Writes the runs between these two calls to a `TraceFile`. `close` also ends it.
  void begin_trace(const std::string& path);
  void end_trace();

 private:
  class Impl;
  Impl& own() const;

  std::unique_ptr<Impl> impl_;
  OwningProcess home_;
};

}  // namespace tugline
