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

/// Where the caller of a rank other than 0 waits for the end of its call. Any thread may use it.
///
/// A call result is held until every rank has its own. Otherwise a rank that has finished could
/// leave the job, and so fail the call of one that has not.
class Inbox {
 public:
  using Answer = std::pair<pb::CallResult, BundlePtr>;

  void hold(Answer answer) {
    change([&] { answer_ = std::move(answer); });
  }
  void release() {
    change([&] { is_released_ = true; });
  }
  /// The job is over. The first cause is kept.
  void end(const pb::Failure& cause) {
    change([&] { ending_ = ending_.value_or(cause); });
  }

  /// None if the time runs out. Throws once the job is over.
  std::optional<Answer> take(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience, [&] { return is_released_ || ending_; }))
      return std::nullopt;
    if (!answer_) throw Error(*ending_);
    is_released_ = false;
    return std::exchange(answer_, std::nullopt);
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
  std::optional<Answer> answer_;
  bool is_released_ = false;
  std::optional<pb::Failure> ending_;
};

}  // namespace tugline
