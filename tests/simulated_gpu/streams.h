#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

/// Kernels run synchronously. Vector clocks track which work a real GPU would surely have finished.
namespace tugline::simulated {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

/// Guards all streams and blocks. No kernel runs under it.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_gpus();

/// Reports a fault that is found where nothing may throw.
[[noreturn]] void abort_with(const std::string& cause);

struct StreamQueue;
struct Recording;

/// A position in a stream's queue.
struct Moment {
  StreamQueue* queue;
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
struct StreamQueue {
  c10::Stream stream;
  size_t number;
  uint64_t tick = 0;
  /// The work that happens before the end of this stream's queue.
  Clock clock{};
  /// Its clock at the last query. That much is done by the next.
  Clock asked{};
  Recording* recording = nullptr;

  Moment now() { return {this, tick}; }
  /// Puts one more operation in the queue.
  Moment advance();
};

StreamQueue& queue_of(c10::Stream stream);
/// An index of -1 is the thread's current device.
StreamQueue& current_queue(c10::DeviceIndex device);

/// What some thread of the host knows to be done.
const Clock& seen_by_host();
void show_to_host(const Clock& done);
/// Counts as a blocking sync, and throws while the thread records.
void wait_for(StreamQueue& queue, const std::string& what);

/// Calls `finish` once the host has seen `moment`, or `finish_early` has asked for `subject`.
void when_seen(Moment moment, const void* subject, std::function<void()> finish);
void finish_early(const void* subject, const Clock& done);

void register_streams();

}  // namespace tugline::simulated
