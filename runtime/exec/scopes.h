#pragma once

#include <cstdint>

#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// The interface through which a rank's interceptors run tasks. Each method is the `Executor`'s,
/// for the program and the values of one scope. Only the compute thread calls them.
class Scopes {
 public:
  Scopes() = default;
  Scopes(const Scopes&) = delete;
  Scopes& operator=(const Scopes&) = delete;
  virtual ~Scopes() = default;

  virtual void receive(int64_t task, int64_t peer, int scope, const TensorBundle& bundle) = 0;
  virtual bool has_ops(int64_t task, int scope) const = 0;
  virtual void run(int64_t task, int scope) = 0;
  virtual bool condition(int64_t task, int scope) = 0;
  virtual BundlePtr pack(int64_t task, int64_t peer, int scope) const = 0;
  virtual void release(int64_t task, int scope) = 0;
};

}  // namespace tugline
