#include "runtime/collective/reducer.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <pthread.h>

#include "runtime/base/error.h"
#include "runtime/base/tracer.h"

namespace tugline {

Reducer::Reducer(std::unique_ptr<Communicator> group, std::chrono::duration<double> grace,
                 pb::Failure fallback_failure)
    : group_(std::move(group)),
      grace_(grace),
      fallback_failure_(std::move(fallback_failure)),
      thread_([this] { serve(); }) {
  pthread_setname_np(thread_.native_handle(), "tugline-reduce");
}

Reducer::~Reducer() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  const bool is_busy = done_ < released_;
  lock.unlock();
  changed_.notify_all();
  if (is_busy) group_->interrupt();
  thread_.join();
}

void Reducer::plan(const pb::RankProgram& program, State& state) {
  const std::scoped_lock lock(mutex_);
  TUGLINE_CHECK(done_ == released_, "buckets were planned during a run");
  buckets_.clear();
  for (const pb::Bucket& planned : program.reduction().buckets())
    buckets_.emplace_back(planned, program, state);
  countdown_.plan(buckets_);
}

void Reducer::begin(uint64_t attempt, const std::vector<const at::Tensor*>& uses) {
  attempt_ = attempt;
  countdown_.begin(uses);
  const std::scoped_lock lock(mutex_);
  released_ = done_ = 0;
  is_abandoned_ = false;
  spans_.clear();
  wake_ = nullptr;
}

void Reducer::has_used(const at::Tensor* gradient) {
  if (!countdown_.has_used(gradient)) return;
  const std::scoped_lock lock(mutex_);
  release_up_to(countdown_.complete());
}

std::optional<std::vector<pb::TraceEvent>> Reducer::finish(std::function<void()> wake) {
  const std::scoped_lock lock(mutex_);
  release_up_to(buckets_.size());
  if (failure_) throw Error(*failure_);
  if (is_finished()) return std::exchange(spans_, {});
  wake_ = std::move(wake);
  return std::nullopt;
}

void Reducer::abandon(uint64_t attempt, const std::atomic<bool>& stop) {
  constexpr std::chrono::milliseconds kStopInterval{20};
  if (attempt != attempt_) begin(attempt, {});
  std::unique_lock lock(mutex_);
  is_abandoned_ = true;
  wake_ = nullptr;
  release_up_to(buckets_.size());
  while (!changed_.wait_for(lock, kStopInterval, [this] { return is_finished(); })) {
    if (stop) throw Error(pb::Failure::CANCELLED, "cancelled");
  }
  if (failure_) throw Error(*failure_);
}

void Reducer::release_up_to(size_t end) {
  if (std::exchange(released_, end) != end) changed_.notify_all();
}

void Reducer::serve() {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::unique_lock lock(mutex_);
  while (!failure_) {
    changed_.wait(lock, [this] { return is_stopping_ || done_ < released_; });
    if (is_stopping_) return;
    try {
      reduce_next(lock);
    } catch (const std::exception& error) {
      if (!lock) lock.lock();
      if (changed_.wait_for(lock, grace_, [this] { return is_stopping_; })) return;
      failure_ = fallback_failure_;
      failure_->mutable_message()->append(brief_message(error));
    }
    if (!is_finished()) continue;
    changed_.notify_all();
    if (wake_) std::exchange(wake_, nullptr)();
  }
}

void Reducer::reduce_next(std::unique_lock<std::mutex>& lock) {
  const Bucket& bucket = buckets_[done_];
  const bool is_abandoned = is_abandoned_;
  pb::TraceEvent span;
  span.set_kind(pb::TraceEvent::REDUCE);
  span.set_task(cat("bucket ", done_));
  lock.unlock();
  span.set_begin_ns(Tracer::now_ns());
  if (is_abandoned) {
    bucket.reduce_dummy_data(*group_);
  } else {
    span.set_bytes(bucket.reduce(*group_, staging_));
  }
  span.set_end_ns(Tracer::now_ns());
  lock.lock();
  spans_.push_back(std::move(span));
  ++done_;
}

}  // namespace tugline
