#pragma once

#include <memory>
#include <optional>

#include "actors/job/job.h"
#include "messages/fleet.pb.h"

namespace tugline {

/// How a process presents itself to a job that it joins.
struct Application {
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

/// Rank 0 has done all that it had to, and wants no more nodes.
struct Dismissed : std::exception {};

/// A rank of a job that another process leads, for a caller that wants to block.
/// One thread uses it at a time.
class Member {
 public:
  /// Dials `options.address` until rank 0 listens there, or `options.patience` is over.
  Member(const Application& application, JobOptions options);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  /// Leaves the job, whose other ranks then fail their next call.
  ~Member();

  /// For a rank without a caller of its own. Returns when the job ends in order, or fails and
  /// will be restarted, which gives true. Throws if the rank is refused or the job fails for good.
  bool serve();

  /// As the `Job`'s.
  void visit(const std::function<void(Worker&)>& work);
  Post& post_office();

  /// Waits for rank 0's call result. If a run comes of the request, `feeds` are this rank's.
  /// Throws once the job is over. An interruption ends the job.
  std::pair<pb::CallResult, BundlePtr> ask(pb::Request request, BundlePtr feeds);

 private:
  class Impl;
  /// Throws in a forked child.
  Impl& own() const;

  std::unique_ptr<Impl> impl_;
  HomeProcess home_;
};

}  // namespace tugline
