#pragma once

#include <chrono>
#include <memory>

#include "messages/serving.pb.h"
#include "runtime/tensor/parcel_fwd.h"

namespace tugline {

struct Progress {
  /// Its `tokens` are only the new ones.
  pb::DeskAnswer news;
  /// Of a run that is done, with labels. Others may have the same tensors: copy them.
  ParcelPtr outputs = nullptr;
};

/// A caller's hold on one call. To destroy it cancels the call. One thread uses it at a time.
class Ticket {
 public:
  Ticket() = default;
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  virtual ~Ticket() = default;

  /// Returns as soon as there is news, and else after `patience`. Throws the call's failure.
  virtual Progress poll(std::chrono::milliseconds patience) = 0;
};

/// Where a rank's callers hand in their calls, from any thread. A ticket must not outlive it.
class Counter {
 public:
  Counter() = default;
  Counter(const Counter&) = delete;
  Counter& operator=(const Counter&) = delete;
  virtual ~Counter() = default;

  /// It does not wait. The call gets a place in the queue during a `poll`. It owns `inputs`.
  virtual std::unique_ptr<Ticket> open(const pb::DeskRequest& request, ParcelPtr inputs) = 0;
};

}  // namespace tugline
