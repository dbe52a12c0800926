#pragma once

#include "messages/cluster.pb.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// The share of a batch that a rank has loaded itself. Its carrier owns it.
class KeptFeeds {
 public:
  /// Calls Python with `arguments`, keeps all results but the first, and returns that one. Returns
  /// null if the process has no Python yet, and the command does not say where to find it.
  BundlePtr load(const pb::LoadFeeds& command, const TensorBundle& arguments);

  /// Returns the feeds, with the kept tensors in place of those that are undefined.
  BundlePtr fill(const TensorBundle& feeds) const;

 private:
  BundlePtr kept_;
};

}  // namespace tugline
