#include "runtime/serving/desk_letters.h"

namespace tugline {
namespace {

// A cancellation waits behind it.
constexpr std::chrono::milliseconds kClerksPatience{100};

class DeskClerk final : public Resident {
 public:
  explicit DeskClerk(std::shared_ptr<Scheduler> scheduler) : scheduler_(std::move(scheduler)) {}

  Letter serve(const Letter& letter) override {
    const auto request = letter.as<pb::ServingRequest>();
    if (!request.has_more()) ticket_.reset();
    if (request.has_depart()) scheduler_->note_departure();
    if (request.has_run() || request.has_generate())
      ticket_ = scheduler_->open(request, letter.bundle);
    if (!ticket_) return {};
    Progress progress = ticket_->poll(kClerksPatience);
    return Letter::of(progress.news, std::move(progress.outputs), true);
  }

 private:
  std::shared_ptr<Scheduler> scheduler_;
  std::unique_ptr<RequestHandle> ticket_;
};

}  // namespace

std::unique_ptr<Resident> make_desk_clerk(std::shared_ptr<Scheduler> scheduler) {
  return std::make_unique<DeskClerk>(std::move(scheduler));
}

class RemoteRequestQueue::RemoteHandle final : public RequestHandle {
 public:
  RemoteHandle(RemoteRequestQueue& counter, const pb::ServingRequest& request, BundlePtr inputs)
      : queue_(counter),
        clerk_(counter.hire_clerk()),
        answer_(counter.ask(clerk_, request, std::move(inputs))) {}
  RemoteHandle(const RemoteHandle&) = delete;
  RemoteHandle& operator=(const RemoteHandle&) = delete;

  ~RemoteHandle() override {
    try {
      pb::ServingRequest request;
      request.set_cancel(true);
      queue_.ask(clerk_, request);
      const std::scoped_lock lock(queue_.mutex_);
      queue_.idle_clerks_.push_back(clerk_);
    } catch (const std::exception&) {
      return;  // The job is over, and the call with it.
    }
  }

  Progress poll(std::chrono::milliseconds patience) override {
    if (!answer_.valid()) {
      pb::ServingRequest request;
      request.set_more(true);
      answer_ = queue_.ask(clerk_, request);
    }
    if (answer_.wait_for(patience) == std::future_status::timeout) return {};
    const Letter letter = answer_.get();
    return {letter.as<pb::RequestStatus>(), letter.bundle};
  }

 private:
  RemoteRequestQueue& queue_;
  int clerk_;
  std::future<Letter> answer_;
};

std::unique_ptr<RequestHandle> RemoteRequestQueue::open(const pb::ServingRequest& request,
                                                        BundlePtr inputs) {
  return std::make_unique<RemoteHandle>(*this, request, std::move(inputs));
}

void RemoteRequestQueue::depart() {
  pb::ServingRequest request;
  request.set_depart(true);
  ask(hire_clerk(), request);
}

int RemoteRequestQueue::hire_clerk() {
  const std::scoped_lock lock(mutex_);
  if (idle_clerks_.empty()) return std::exchange(next_clerk_, next_clerk_ + ranks_);
  const int clerk = idle_clerks_.back();
  idle_clerks_.pop_back();
  return clerk;
}

std::future<Letter> RemoteRequestQueue::ask(int clerk, const pb::ServingRequest& request,
                                            BundlePtr inputs) {
  pb::Addressee to;
  to.set_kind(pb::Addressee::DESK_CLERK);
  to.set_id(clerk);
  return post_.ask(to, Letter::of(request, std::move(inputs), true));
}

}  // namespace tugline
