#pragma once

#include <vector>

#include "messages/serving.pb.h"
#include "runtime/compiler/partition/partition.h"

/// Cuts a forward pass into a chain, in which a stage passes on all that any later one reads. The
/// last feeds and fetches, one for each of `growing_dims`, are a cache that stays on its stage.
namespace tugline {

using GrowingDims = google::protobuf::RepeatedField<int32_t>;

/// Balanced, where `owners` and the cache allow. It adds the state that has no owner yet.
Cuts chain_cuts(pb::Program program, const GrowingDims& growing_dims, int stages,
                Processor processor, Owners& owners);

std::vector<pb::StagePlan::Part> cut_into_parts(const pb::Program& program,
                                                const GrowingDims& growing_dims, const Cuts& cuts);

}  // namespace tugline
