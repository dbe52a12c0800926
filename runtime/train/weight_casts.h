#pragma once

#include "runtime/compiler/partition/training_stages.h"

namespace tugline {

/// Takes autocast's casts of float32 weights out of the stages' passes, and lists them in the
/// requirements. A stage then casts each weight once a step, and keeps the copy as state.
void hoist_weight_casts(TrainingStages& stages);

}  // namespace tugline
