#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

/// Kernels run at once, and vector clocks say what a real GPU would have been sure to have done.
namespace tugline::simulated {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

/// Guards all streams and blocks. No kernel runs under it.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_gpus();

/// For a fault that is found where nothing may throw.
[[noreturn]] void abort_with(const std::string& cause);

struct Lane;
struct Recording;

/// A place in a stream's queue.
struct Moment {
  Lane* lane;
  uint64_t tick;
};

/// How far each stream has got.
class Clock {
 public:
  void join(const Clock& other);
  void join(Moment moment);
  bool covers(const Clock& other) const;
  bool covers(Moment moment) const;

 private:
  std::vector<uint64_t> ticks_;
};

/// A stream's state. It is never destroyed.
struct Lane {
  c10::Stream stream;
  size_t number;
  uint64_t tick = 0;
  /// What has happened by the time that this stream's work so far has.
  Clock clock{};
  /// Its clock at the last query. That much is done by the next.
  Clock asked{};
  Recording* recording = nullptr;

  Moment now() { return {this, tick}; }
  /// Puts one more thing in the queue.
  Moment advance();
};

Lane& lane_of(c10::Stream stream);
/// An index of -1 is the thread's current device.
Lane& current_lane(c10::DeviceIndex device);

/// What some thread of the host knows to be done.
const Clock& seen_by_host();
void show_to_host(const Clock& done);
/// Counts as a blocking sync, and throws while the thread records.
void wait_for(Lane& lane, const std::string& what);

/// Calls `finish` once the host has seen `moment`, or `finish_early` has asked for `subject`.
void when_seen(Moment moment, const void* subject, std::function<void()> finish);
void finish_early(const void* subject, const Clock& done);

void register_streams();

}  // namespace tugline::simulated
