#pragma once

#include <vector>

#include "messages/ctr.pb.h"
#include "runtime/ctr/pass_builder.h"

namespace tugline {

/// What one pass may take on each worker's GPU, of which `reports` has one for each worker. It is
/// the same for all, and leaves room for the dense model and for the next pass.
/// Throws a CONFIG error if the model leaves none. The first worker must be in this process.
GpuRoom room_for_a_pass(const pb::DenseRequest::Open& setup,
                        const std::vector<pb::GpuReport>& reports);

}  // namespace tugline
