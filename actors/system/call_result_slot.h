#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

#include "messages/fleet.pb.h"
#include "runtime/base/error.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// The caller of a rank other than 0 waits here for the result of its call. Any thread may use it.
///
/// A call result is held until every rank has its own. Otherwise a rank that has finished could
/// leave the job, and so fail the call of one that has not.
class CallResultSlot {
 public:
  using Result = std::pair<pb::CallResult, BundlePtr>;

  void hold(Result result) {
    change([&] { result_ = std::move(result); });
  }
  void release() {
    change([&] { is_released_ = true; });
  }
  /// The job is over. The first cause is kept.
  void end(const pb::Failure& cause) {
    change([&] { failure_ = failure_.value_or(cause); });
  }

  /// Returns none on timeout. Throws once the job is over.
  std::optional<Result> take(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, timeout, [&] { return is_released_ || failure_; }))
      return std::nullopt;
    if (!result_) throw Error(*failure_);
    is_released_ = false;
    return std::exchange(result_, std::nullopt);
  }

 private:
  template <class Change>
  void change(const Change& apply) {
    const std::scoped_lock lock(mutex_);
    apply();
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Result> result_;
  bool is_released_ = false;
  std::optional<pb::Failure> failure_;
};

}  // namespace tugline
