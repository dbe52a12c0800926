#pragma once

#include "messages/serving.pb.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// Reads the plan's weights, or their slices, from its folder into `state`. It checks the size of
/// every file of the export, and the checksum of each that it reads from.
///
/// Throws a CONFIG error that names the file that is damaged, or the folder if that holds other
/// weights than the export that the plan was made from.
void read_weights(const pb::StagePlan& plan, State& state);

}  // namespace tugline
