#pragma once

#include <optional>
#include <string>
#include <vector>

#include "messages/pipeline.pb.h"
#include "messages/program.pb.h"

/// These turn a capture into a program that users can split anywhere: every variable gets a name,
/// and each in-place op lists the other variables that it changes.
namespace tugline {

/// Adds the ops that zero the gradients and, with an optimiser, those that apply them. The
/// capture's fetches get their names: "loss", and those of its metrics.
pb::Program complete_step(pb::Program capture, const std::optional<pb::Optimizer>& optimizer);

/// Assigns the capture's fetches to the variables `outputs`, which may also be among its feeds.
pb::Program complete_function(pb::Program capture, const std::vector<std::string>& outputs);

}  // namespace tugline
