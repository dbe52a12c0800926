#include "runtime/collective/collective_thread.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <pthread.h>

#include "runtime/base/error.h"

namespace tugline {

CollectiveThread::CollectiveThread(Communicator& group, const std::atomic<bool>& stop,
                                   std::chrono::duration<double> grace,
                                   pb::Failure fallback_failure)
    : group_(group),
      stop_(stop),
      grace_(grace),
      fallback_failure_(std::move(fallback_failure)),
      thread_([this] { serve(); }) {
  pthread_setname_np(thread_.native_handle(), "tugline-reduce");
}

CollectiveThread::~CollectiveThread() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  const bool is_busy = !queue_.empty();
  lock.unlock();
  changed_.notify_all();
  if (is_busy) group_.interrupt();
  thread_.join();
}

void CollectiveThread::enqueue(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
  }
  changed_.notify_all();
}

size_t CollectiveThread::pending() const {
  const std::scoped_lock lock(mutex_);
  return queue_.size();
}

void CollectiveThread::wait(size_t count) {
  constexpr std::chrono::milliseconds kStopInterval{20};
  std::unique_lock lock(mutex_);
  while (
      !changed_.wait_for(lock, kStopInterval, [&] { return failure_ || queue_.size() <= count; })) {
    if (stop_) throw Error(pb::Failure::CANCELLED, "cancelled");
  }
  if (failure_) throw Error(*failure_);
}

void CollectiveThread::serve() {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::unique_lock lock(mutex_);
  while (!failure_) {
    changed_.wait(lock, [this] { return is_stopping_ || !queue_.empty(); });
    if (is_stopping_) return;
    const std::function<void()> work = std::move(queue_.front());
    lock.unlock();
    try {
      work();
      lock.lock();
      queue_.pop_front();
    } catch (const std::exception& error) {
      lock.lock();
      if (changed_.wait_for(lock, grace_, [this] { return is_stopping_; })) return;
      failure_ = fallback_failure_;
      failure_->mutable_message()->append(brief_message(error));
    }
    changed_.notify_all();
  }
}

}  // namespace tugline
