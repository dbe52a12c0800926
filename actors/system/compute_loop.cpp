#include "actors/system/compute_loop.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <limits>

namespace tugline {
namespace {

using Clock = std::chrono::steady_clock;

// This covers the Python code between two steps. A thread that sleeps may wake on its peer's core.
constexpr std::chrono::microseconds kSpinTime{5000};
constexpr std::chrono::microseconds kBacklogRetry{100};

thread_local const ComputeLoop* this_threads_loop = nullptr;

}  // namespace

ComputeLoop::ComputeLoop(caf::actor_system& system)
    : execution_unit(&system), thread_([this] { run(); }) {
  pthread_setname_np(thread_.native_handle(), "tugline-compute");
}

ComputeLoop::~ComputeLoop() {
  stopping_ = true;
  doorbell_.ring();
  thread_.join();
}

void ComputeLoop::exec_later(caf::resumable* actor) {
  if (this_threads_loop == this) return ready_.push_back(actor);
  const std::scoped_lock lock(mutex_);
  from_other_threads_.push_back(actor);
  has_messages_ = true;
  doorbell_.ring();
}

void ComputeLoop::run_on_thread(const std::function<void()>& work) {
  std::future<void> done;
  {
    const std::scoped_lock lock(mutex_);
    done = calls_.emplace_back(work).get_future();
    has_messages_ = true;
    doorbell_.ring();
  }
  done.get();
}

void ComputeLoop::watch(const Links* links, const GpuSequencer* sequencer, MessageBus bus,
                        bool spin) {
  links_ = links;
  sequencer_ = sequencer;
  bus_ = std::move(bus);
  spin_ = spin;
  attended_.clear();
  for (size_t peer = 0; links_ != nullptr && peer < links_->size(); ++peer) {
    if (Link* link = (*links_)[peer].get()) attended_.push_back(link);
  }
}

void ComputeLoop::attend_to(const std::set<int>& peers) {
  if (links_ == nullptr) return;
  set_link_state(Link::CallerState::kAsleep);
  attended_.clear();
  for (const int peer : peers) {
    if (Link* link = links_->at(peer).get()) attended_.push_back(link);
  }
}

void ComputeLoop::request_turn(PriorityKey key, Interceptor interceptor) {
  waiting_for_turn_.emplace_back(key, std::move(interceptor));
}

void ComputeLoop::run() {
  this_threads_loop = this;
  while (true) {
    run_actors();
    poll_links();
    if (has_messages_) {
      take_messages();
    } else if (links_need_service()) {
      caf::anon_send(bus_, PollAtom::value);
    } else if (!waiting_for_turn_.empty() && !has_backlog()) {
      // A task may wait in a collective for a rank that is waiting for the backlog.
      give_turn();
    } else if (stopping_) {
      return;
    } else {
      wait_for_work();
    }
  }
}

void ComputeLoop::take_messages() {
  std::vector<std::packaged_task<void()>> calls;
  {
    const std::scoped_lock lock(mutex_);
    ready_.insert(ready_.end(), from_other_threads_.begin(), from_other_threads_.end());
    from_other_threads_.clear();
    calls.swap(calls_);
    has_messages_ = false;
  }
  if (!calls.empty()) run_actors();
  for (auto& call : calls) call();
}

void ComputeLoop::run_actors() {
  // With this unit, an actor of the control thread still runs there when ours send to it.
  caf::execution_unit* const unit = system().dummy_execution_unit();
  while (!ready_.empty()) {
    caf::resumable* actor = ready_.front();
    ready_.pop_front();
    const auto result = actor->resume(unit, std::numeric_limits<size_t>::max());
    result == caf::resumable::resume_later ? ready_.push_back(actor) : intrusive_ptr_release(actor);
  }
}

bool ComputeLoop::links_need_service() const {
  if (sequencer_ != nullptr && sequencer_->needs_service()) return true;
  return links_ != nullptr && std::ranges::any_of(*links_, [](const auto& link) {
           return link && link->needs_service();
         });
}

bool ComputeLoop::has_backlog() const {
  return links_ != nullptr && std::ranges::any_of(*links_, [](const auto& link) {
           return link && link->must_be_polled();
         });
}

bool ComputeLoop::poll_links() const {
  return std::ranges::count_if(attended_, &Link::poll_io) > 0;
}

void ComputeLoop::set_link_state(Link::CallerState state) const {
  for (Link* link : attended_) link->set_caller_state(state);
}

void ComputeLoop::give_turn() {
  const auto first =
      std::ranges::min_element(waiting_for_turn_, {}, &std::pair<PriorityKey, Interceptor>::first);
  caf::anon_send(first->second, TurnAtom::value);
  waiting_for_turn_.erase(first);
}

bool ComputeLoop::has_work() const { return has_messages_ || stopping_ || links_need_service(); }

bool ComputeLoop::spin() {
  set_link_state(Link::CallerState::kPolling);
  for (auto until = Clock::now() + kSpinTime; Clock::now() < until;) {
    const bool is_transferring = poll_links();
    if (has_work()) return true;
    if (is_transferring) {
      until = Clock::now() + kSpinTime;
    } else {
      std::this_thread::yield();
    }
  }
  return false;
}

void ComputeLoop::wait_for_work() {
  if (spin_ && spin()) return set_link_state(Link::CallerState::kBusy);
  const bool is_copying = sequencer_ != nullptr && sequencer_->must_be_polled();
  set_link_state(Link::CallerState::kAsleep);
  doorbell_.sleep_unless([this] { return has_work(); },
                         has_backlog() || is_copying ? std::optional(kBacklogRetry) : std::nullopt);
  set_link_state(Link::CallerState::kBusy);
}

}  // namespace tugline
