#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/rpc/operations.h"

namespace tugline {

using Progress = Reply<pb::RequestProgress>;

/// A handle to one request. Destroying it cancels the request. One thread uses it at a
/// time.
class RequestHandle {
 public:
  RequestHandle() = default;
  RequestHandle(const RequestHandle&) = delete;
  RequestHandle& operator=(const RequestHandle&) = delete;
  virtual ~RequestHandle() = default;

  /// Returns the progress since the last call, or none on timeout. Throws the request's failure.
  virtual std::optional<Progress> wait_for(std::chrono::milliseconds timeout) = 0;
};

/// Takes the requests of a rank's callers, from any thread. It must outlive its handles.
class RequestQueue {
 public:
  RequestQueue() = default;
  RequestQueue(const RequestQueue&) = delete;
  RequestQueue& operator=(const RequestQueue&) = delete;
  virtual ~RequestQueue() = default;

  /// It does not wait for a slot in the queue. The request owns `inputs`.
  virtual std::unique_ptr<RequestHandle> submit(const pb::ServingRequest& request,
                                                BundlePtr inputs) = 0;

  /// Only rank 0 has these two. The first throws the failure that has ended the job, if any.
  virtual pb::ServingStats stats() = 0;
  virtual std::vector<int64_t> end_tokens() = 0;
};

}  // namespace tugline
