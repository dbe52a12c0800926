#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "runtime/base/forks.h"
#include "runtime/rpc/rank_command.h"

namespace tugline {

class Post;
class Worker;

/// How often a wait calls `check_interrupt`.
inline constexpr std::chrono::milliseconds kInterruptInterval{50};

struct JobOptions {
  int ranks = 1;
  /// The ranks are so many copies of one pipeline, one after another.
  int replicas = 1;
  /// So many neighbouring ranks share each stage.
  int group_size = 1;
  /// The first so many ranks have a click-through worker each.
  int workers = 0;
  /// For each rank's kernels. With 0, the ranks of a machine share out its cores.
  int threads = 0;
  /// Computes on GPUs. On each machine the first rank takes this one, and the others count on.
  std::optional<int> gpu = {};
  /// The silence after which a node counts as lost.
  std::chrono::duration<double> timeout{30};
  /// The path of `tugline-node`.
  std::string node_program = {};
  /// "HOST:PORT" where rank 0 waits for ranks that start apart. If empty, it starts them itself.
  std::string address = {};
  /// How long such ranks wait for each other: to join, and at each call.
  std::chrono::duration<double> patience{600};
  /// They are not nodes but callers, each with its rank. Their secret may be the user's file's.
  bool ranks_are_callers = false;
  bool tls = false;
  /// If it fails, another job will take its place, so a cluster's nodes must dial again.
  bool restarts = false;
  /// Rank 0 saves on SIGTERM, so the nodes must outlive that signal.
  bool saves_on_sigterm = false;
  /// That of the torch that Python has found. All ranks must have the same.
  std::string torch_version = {};
  /// Called now and then during a wait. It throws to interrupt, as Python does on Ctrl-C.
  std::function<void()> check_interrupt = {};

  bool starts_nodes() const { return address.empty(); }
};

/// Tells a launcher's nodes, which wait at `options.address`, that no job will follow. It waits
/// for them for `options.patience`.
void dismiss_nodes(const JobOptions& options, bool has_failed);

/// Rank 0 with its coordinator and nodes, for a caller that wants to block. One thread uses it at a
/// time. In a forked child, closing or destroying it ends nothing, and calls throw a CONFIG error.
class Job {
 public:
  /// Returns when all nodes have joined and are linked.
  explicit Job(JobOptions options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Ends the nodes, and kills those that do not go at once. Only `end_trace` may follow.
  void close();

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

  /// From any thread, while `execute` waits for a standing run: starts a scope, or ends the run.
  void admit(int scope);
  void end_standing_run();

  /// For a failure that came by the post: throws the job's own account of its end, if it has one.
  void throw_first_cause();

  void throw_if_interrupted();
  bool has_ended() const;

  /// Gives out commands that have no result. If the job has ended, the next call says so.
  void post(RankCommands commands);
  /// Waits for a request from the caller of each other rank. An interruption ends the job.
  std::vector<pb::Request> gather();
  /// Calls `work` with rank 0's worker, on its compute thread.
  void visit(const std::function<void(Worker&)>& work);

  /// Rank 0's. Any thread may use it.
  Post& post_office();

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
  HomeProcess home_;
};

}  // namespace tugline
