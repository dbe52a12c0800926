#pragma once

#include <vector>

#include "messages/serving.pb.h"
#include "runtime/compiler/partition/cuts.h"

namespace tugline {

using GrowingDims = google::protobuf::RepeatedField<int32_t>;

/// Splits a forward pass into a chain of stages, each with its own copy of the weights that it
/// reads. The last feeds and fetches, one for each of `growing_dims`, are a KV cache that stays on
/// its stage.
std::vector<pb::StagePlan::Part> split_for_serving(const pb::Program& program,
                                                   const GrowingDims& growing_dims,
                                                   const Cuts& cuts);

}  // namespace tugline
