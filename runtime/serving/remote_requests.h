#pragma once

#include <functional>
#include <unordered_map>

#include "runtime/rpc/router.h"
#include "runtime/serving/request_handle.h"

/// Where each rank has a caller, these two carry its requests to rank 0's scheduler.
namespace tugline {

class Scheduler;

/// The client, on a rank other than 0. `rpc` must outlive it.
class RemoteRequestQueue final : public RequestQueue {
 public:
  RemoteRequestQueue(RpcRouter& rpc, int rank, int ranks) : rpc_(rpc), rank_(rank), ranks_(ranks) {}

  std::unique_ptr<RequestHandle> submit(const pb::ServingRequest& request,
                                        BundlePtr inputs) override;
  pb::ServingStats stats() override;
  std::vector<int64_t> end_tokens() override;

  /// Tells the scheduler that no more requests will come.
  void leave();

 private:
  RpcRouter& rpc_;
  int rank_;
  int ranks_;
};

/// The other ranks' open requests, on rank 0. The scheduler actor owns it, and no call waits.
class RemoteRequests {
 public:
  explicit RemoteRequests(std::shared_ptr<Scheduler> scheduler)
      : scheduler_(std::move(scheduler)) {}

  /// Any thread calls `on_progress` when `take_progress` may have something new.
  void submit(const pb::SubmitRequest& request, const BundlePtr& inputs,
              std::function<void()> on_progress);
  /// Throws the request's failure. It forgets a request that is done or has failed.
  std::optional<Progress> take_progress(uint64_t id);
  void cancel(uint64_t id) { handles_.erase(id); }
  pb::Done leave(const pb::LeaveServing& request);

 private:
  std::shared_ptr<Scheduler> scheduler_;
  std::unordered_map<uint64_t, std::unique_ptr<RequestHandle>> handles_;
};

}  // namespace tugline
