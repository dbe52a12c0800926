#pragma once

#include <memory>
#include <optional>

#include "actors/job/job.h"

namespace tugline {

/// What a process says about itself when it joins a job.
struct JoinOptions {
  /// As in `pb::Join`.
  std::optional<int> rank = {};
  std::optional<int> launcher_rank = {};
  std::optional<int> local_rank = {};
  /// "HOST" or "HOST:PORT" for other hosts to dial. By default, the address from which it reaches
  /// the coordinator.
  std::string advertise = {};
  /// Rank 0 has started it.
  bool is_child = false;
};

/// Rank 0 has finished, and will open no further job.
struct Dismissed : std::exception {};

/// A rank of a job that another process leads, for a caller that wants to block.
/// One thread uses it at a time.
class JobClient {
 public:
  /// Dials `options.address` until rank 0 listens there, or `options.join_timeout` is over.
  JobClient(const JoinOptions& join, JobOptions options);
  JobClient(const JobClient&) = delete;
  JobClient& operator=(const JobClient&) = delete;
  /// Leaves the job, whose other ranks then fail their next call.
  ~JobClient();

  /// For a rank without a caller of its own. Returns false when the job ends normally, and true
  /// when it fails and will be restarted. Throws if the rank is refused or the job fails for good.
  bool serve();
  /// Waits for rank 0 to end the job, for whatever cause.
  void await_end();

  /// These two work as in `Job`.
  void with_state(const std::function<void(RankState&)>& work);
  RpcRouter& rpc();

  /// Waits for rank 0's call result. If a run comes of the request, `feeds` are this rank's.
  /// Throws once the job is over. An interruption ends the job.
  std::pair<pb::CallResult, BundlePtr> call(pb::Request request, BundlePtr feeds);

 private:
  class Impl;
  /// Throws in a forked child.
  Impl& own() const;

  std::unique_ptr<Impl> impl_;
  OwningProcess home_;
};

}  // namespace tugline
