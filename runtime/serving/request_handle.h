#pragma once

#include <chrono>
#include <memory>

#include "messages/serving.pb.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

struct Progress {
  /// Its `tokens` are only the new ones.
  pb::RequestStatus news;
  /// Of a run that is done, with labels. Others may have the same tensors: copy them.
  BundlePtr outputs = nullptr;
};

/// A caller's hold on one call. To destroy it cancels the call. One thread uses it at a time.
class RequestHandle {
 public:
  RequestHandle() = default;
  RequestHandle(const RequestHandle&) = delete;
  RequestHandle& operator=(const RequestHandle&) = delete;
  virtual ~RequestHandle() = default;

  /// Returns as soon as there is news, and else after `patience`. Throws the call's failure.
  virtual Progress poll(std::chrono::milliseconds patience) = 0;
};

/// Where a rank's callers hand in their calls, from any thread. A ticket must not outlive it.
class RequestQueue {
 public:
  RequestQueue() = default;
  RequestQueue(const RequestQueue&) = delete;
  RequestQueue& operator=(const RequestQueue&) = delete;
  virtual ~RequestQueue() = default;

  /// It does not wait. The call gets a place in the queue during a `poll`. It owns `inputs`.
  virtual std::unique_ptr<RequestHandle> open(const pb::ServingRequest& request,
                                              BundlePtr inputs) = 0;
};

}  // namespace tugline
