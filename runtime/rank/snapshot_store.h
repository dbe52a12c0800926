#pragma once

#include <string>
#include <unordered_map>

#include "runtime/rpc/operations.h"

namespace tugline {

/// A copy of a rank's state, from which a checkpoint is written as steps go on. Its actor
/// owns it.
class SnapshotStore {
 public:
  /// `live` has a tensor for each name.
  void take(const pb::StateNames& names, const TensorBundle& live);
  Reply<pb::StateTensors> read(const pb::ReadSnapshot& request);

 private:
  /// The index of each name's tensor in `copies_`.
  std::unordered_map<std::string, size_t> indices_;
  BundlePtr copies_;
};

}  // namespace tugline
