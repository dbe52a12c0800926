#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

#include "messages/cluster.pb.h"

namespace tugline {

/// Collects one rank's trace spans until its next `CommandResult`. Check `is_on` before adding any.
class Tracer {
 public:
  bool is_on() const { return is_on_; }
  void set_enabled(bool on) { is_on_ = on; }

  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  /// Adds a span that ends now.
  void add(pb::TraceEvent::Kind kind, const std::string& task, const std::string& peer, int scope,
           int64_t begin_ns, uint64_t bytes = 0) {
    if (events_.size() >= kMaxEventsInARun) return;
    pb::TraceEvent& event = *events_.Add();
    event.set_kind(kind);
    event.set_task(task);
    event.set_peer(peer);
    event.set_scope(scope);
    event.set_begin_ns(begin_ns);
    event.set_end_ns(now_ns());
    event.set_bytes(bytes);
  }

  void add(pb::TraceEvent event) { *events_.Add() = std::move(event); }

  void move_events_to(pb::CommandResult& result) {
    if (events_.empty()) return;
    const int64_t offset = clock_offset_ns_;
    for (pb::TraceEvent& event : events_) {
      event.set_begin_ns(event.begin_ns() + offset);
      event.set_end_ns(event.end_ns() + offset);
    }
    result.mutable_events()->Swap(&events_);
  }

  /// Updates the offset to rank 0's clock from a heartbeat's reply. Any one thread may call this.
  void compare_clocks(const pb::Heartbeat& beat) {
    // Rank 0 answered between the two readings of our clock. The offset moves only as it must, so
    // it stays 0 on rank 0's host, and follows a clock that drifts.
    clock_offset_ns_ = std::clamp(clock_offset_ns_.load(), beat.answered_ns() - now_ns(),
                                  beat.answered_ns() - beat.sent_ns());
  }

 private:
  // A loop may fire without limit, and all of a run's events are sent in one message.
  static constexpr int kMaxEventsInARun = 200'000;

  bool is_on_ = false;
  std::atomic<int64_t> clock_offset_ns_ = 0;
  google::protobuf::RepeatedPtrField<pb::TraceEvent> events_;
};

}  // namespace tugline
