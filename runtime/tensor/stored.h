#pragma once

#include <ATen/core/Tensor.h>

#include "messages/cluster.pb.h"

namespace tugline {

/// Reads a tensor, or a part of it, from its file or its shards, and gives it the dtype and strides
/// that are asked for. Throws a CONFIG error that names a file that cannot be read or is too short.
at::Tensor read_stored(const pb::StoredTensor& stored);

/// Returns a contiguous copy of that slice of `whole`.
at::Tensor slice_of(const at::Tensor& whole, const pb::Slice& slice);

}  // namespace tugline
