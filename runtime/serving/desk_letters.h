#pragma once

#include <memory>

#include "runtime/rpc/post.h"
#include "runtime/serving/scheduler.h"

/// Carries the calls of another rank's callers to rank 0's scheduler, where a clerk holds each
/// ticket.
namespace tugline {

std::unique_ptr<Resident> make_desk_clerk(std::shared_ptr<Scheduler> scheduler);

class RemoteRequestQueue final : public RequestQueue {
 public:
  /// `post` must outlive it.
  RemoteRequestQueue(Post& post, int rank, int ranks)
      : post_(post), next_clerk_(rank), ranks_(ranks) {}

  std::unique_ptr<RequestHandle> open(const pb::ServingRequest& request, BundlePtr inputs) override;
  /// Tells the scheduler that no more calls will come.
  void depart();

 private:
  class RemoteHandle;

  int hire_clerk();
  std::future<Letter> ask(int clerk, const pb::ServingRequest& request, BundlePtr inputs = nullptr);

  Post& post_;
  std::mutex mutex_;
  std::vector<int> idle_clerks_;
  int next_clerk_;
  int ranks_;
};

}  // namespace tugline
