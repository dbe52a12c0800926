#include "runtime/serving/desk_letters.h"

namespace tugline {
namespace {

// A cancellation waits behind it.
constexpr std::chrono::milliseconds kClerksPatience{100};

class DeskClerk final : public Resident {
 public:
  explicit DeskClerk(std::shared_ptr<Desk> desk) : desk_(std::move(desk)) {}

  Letter serve(const Letter& letter) override {
    const auto request = letter.as<pb::DeskRequest>();
    if (!request.has_more()) ticket_.reset();
    if (request.has_depart()) desk_->note_departure();
    if (request.has_run() || request.has_generate()) ticket_ = desk_->open(request, letter.parcel);
    if (!ticket_) return {};
    Progress progress = ticket_->poll(kClerksPatience);
    return Letter::of(progress.news, std::move(progress.outputs), true);
  }

 private:
  std::shared_ptr<Desk> desk_;
  std::unique_ptr<Ticket> ticket_;
};

}  // namespace

std::unique_ptr<Resident> make_desk_clerk(std::shared_ptr<Desk> desk) {
  return std::make_unique<DeskClerk>(std::move(desk));
}

class FarCounter::FarTicket final : public Ticket {
 public:
  FarTicket(FarCounter& counter, const pb::DeskRequest& request, ParcelPtr inputs)
      : counter_(counter),
        clerk_(counter.hire_clerk()),
        answer_(counter.ask(clerk_, request, std::move(inputs))) {}
  FarTicket(const FarTicket&) = delete;
  FarTicket& operator=(const FarTicket&) = delete;

  ~FarTicket() override {
    try {
      pb::DeskRequest request;
      request.set_cancel(true);
      counter_.ask(clerk_, request);
      const std::scoped_lock lock(counter_.mutex_);
      counter_.idle_clerks_.push_back(clerk_);
    } catch (const std::exception&) {
      return;  // The job is over, and the call with it.
    }
  }

  Progress poll(std::chrono::milliseconds patience) override {
    if (!answer_.valid()) {
      pb::DeskRequest request;
      request.set_more(true);
      answer_ = counter_.ask(clerk_, request);
    }
    if (answer_.wait_for(patience) == std::future_status::timeout) return {};
    const Letter letter = answer_.get();
    return {letter.as<pb::DeskAnswer>(), letter.parcel};
  }

 private:
  FarCounter& counter_;
  int clerk_;
  std::future<Letter> answer_;
};

std::unique_ptr<Ticket> FarCounter::open(const pb::DeskRequest& request, ParcelPtr inputs) {
  return std::make_unique<FarTicket>(*this, request, std::move(inputs));
}

void FarCounter::depart() {
  pb::DeskRequest request;
  request.set_depart(true);
  ask(hire_clerk(), request);
}

int FarCounter::hire_clerk() {
  const std::scoped_lock lock(mutex_);
  if (idle_clerks_.empty()) return std::exchange(next_clerk_, next_clerk_ + ranks_);
  const int clerk = idle_clerks_.back();
  idle_clerks_.pop_back();
  return clerk;
}

std::future<Letter> FarCounter::ask(int clerk, const pb::DeskRequest& request, ParcelPtr inputs) {
  pb::Addressee to;
  to.set_kind(pb::Addressee::DESK_CLERK);
  to.set_id(clerk);
  return post_.ask(to, Letter::of(request, std::move(inputs), true));
}

}  // namespace tugline
