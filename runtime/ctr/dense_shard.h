#pragma once

#include <memory>

#include "runtime/rpc/operations.h"

namespace tugline {

/// In ASYNC mode, holds some of the dense parameters and applies each push as it comes. Its actor
/// owns it, and ctr.proto describes the requests.
class DenseShard {
 public:
  DenseShard();
  ~DenseShard();

  pb::Done open(const pb::OpenDenseShard& request);
  pb::Done store(const pb::StoreState& request, const BundlePtr& tensors);
  Reply<pb::StateTensors> fetch(const pb::FetchState& request);
  /// Replies with the updated parameters.
  Reply<pb::StateTensors> push(const pb::PushDenseGradients& request, const BundlePtr& gradients);

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace tugline
