#pragma once

#include <string>
#include <unordered_map>

#include "runtime/rpc/operations.h"

namespace tugline {

/// Writes and reads a rank's state for a checkpoint: the live state, or a copy of it, so that steps
/// can go on. Its actor owns it.
class SnapshotStore {
 public:
  /// Returns the state that a request needs.
  static pb::StateNames names_in(const pb::WriteSnapshot& request);

  /// `live` has a tensor for each name.
  void take(const pb::StateNames& names, const TensorBundle& live);
  /// Returns the copies of that state.
  BundlePtr copies_of(const pb::StateNames& names) const;

  /// In these two, `state` has a tensor for each name of the request, on any device.
  static Reply<pb::StateTensors> read(const pb::ReadSnapshot& request, const TensorBundle& state);
  static Reply<pb::WrittenFile> write(const pb::WriteSnapshot& request, const TensorBundle& state);

  pb::InspectedFiles inspect(const pb::InspectFiles& request);

 private:
  /// The index of each name's tensor in `copies_`.
  std::unordered_map<std::string, size_t> indices_;
  BundlePtr copies_;
};

}  // namespace tugline
