#include "runtime/serving/remote_requests.h"

#include "runtime/serving/scheduler.h"

namespace tugline {
namespace {

pb::ActorAddress scheduler_address() { return actor_address(pb::ActorAddress::SCHEDULER, 0); }

class RemoteHandle final : public RequestHandle {
 public:
  RemoteHandle(RpcRouter& rpc, const pb::SubmitRequest& request, BundlePtr inputs)
      : rpc_(rpc),
        id_(request.id()),
        reply_(rpc.call(scheduler_address(), request, std::move(inputs))) {}
  RemoteHandle(const RemoteHandle&) = delete;
  RemoteHandle& operator=(const RemoteHandle&) = delete;

  ~RemoteHandle() override {
    try {
      if (!is_done_) call(pb::CancelRequest());
    } catch (const std::exception&) {
      return;  // The job has ended, and the request with it.
    }
  }

  std::optional<Progress> wait_for(std::chrono::milliseconds timeout) override {
    if (!reply_.valid()) reply_ = call(pb::AwaitProgress());
    if (reply_.wait_for(timeout) == std::future_status::timeout) return std::nullopt;
    Progress progress = reply_.get();
    is_done_ = progress.message.is_done();
    return progress;
  }

 private:
  template <class Request>
  ReplyFuture<Request> call(Request request) {
    request.set_id(id_);
    return rpc_.call(scheduler_address(), std::move(request));
  }

  RpcRouter& rpc_;
  uint64_t id_;
  std::future<Progress> reply_;
  bool is_done_ = false;
};

}  // namespace

std::unique_ptr<RequestHandle> RemoteRequestQueue::submit(const pb::ServingRequest& request,
                                                          BundlePtr inputs) {
  pb::SubmitRequest submit;
  submit.set_id(request.number() * ranks_ + rank_);
  *submit.mutable_request() = request;
  return std::make_unique<RemoteHandle>(rpc_, submit, std::move(inputs));
}

pb::ServingStats RemoteRequestQueue::stats() {
  throw Error(pb::Failure::CONFIG, "only rank 0 has the stats");
}

std::vector<int64_t> RemoteRequestQueue::end_tokens() {
  throw Error(pb::Failure::CONFIG, "only rank 0 has the end tokens");
}

void RemoteRequestQueue::leave() { rpc_.call(scheduler_address(), pb::LeaveServing()); }

void RemoteRequests::submit(const pb::SubmitRequest& request, const BundlePtr& inputs,
                            std::function<void()> on_progress) {
  handles_[request.id()] = scheduler_->submit(request.request(), inputs, std::move(on_progress));
}

std::optional<Progress> RemoteRequests::take_progress(uint64_t id) {
  auto handle = handles_.extract(id);
  if (handle.empty()) throw Error(pb::Failure::CANCELLED, "cancelled");
  std::optional<Progress> progress = handle.mapped()->wait_for({});
  if (!progress || !progress->message.is_done()) handles_.insert(std::move(handle));
  return progress;
}

pb::Done RemoteRequests::leave(const pb::LeaveServing& /*request*/) {
  scheduler_->remove_caller();
  return {};
}

}  // namespace tugline
