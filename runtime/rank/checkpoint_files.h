#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "messages/rpc.pb.h"

/// A rank's own access to the folder of a checkpoint.
namespace tugline {

/// Writes the file durably, or else leaves none and says why. `value_of` gives each entry's tensor,
/// on the host. It creates nothing but that one new file, in a folder that has the marker.
pb::WrittenFile write_checkpoint_file(const pb::WriteSnapshot& request,
                                      const std::function<at::Tensor(int entry)>& value_of);

pb::InspectedFiles inspect_files(const pb::InspectFiles& request);

}  // namespace tugline
