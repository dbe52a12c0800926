#pragma once

#include <vector>

#include "messages/pipeline.pb.h"
#include "runtime/compiler/partition/training_stages.h"

namespace tugline {

/// The state in which stage 0 sums the counts of a step's micro-batches.
inline constexpr const char* kTotalCount = "@count";

/// Has each micro-batch add its variable `count` to that total.
void add_up_counts(pb::Program& program, int count);

/// Has each micro-batch record which of the program's optional gradients it has.
void record_presences(pb::Program& program);

/// Returns each rank's work that is done once a step: before the passes, and from the commit on.
/// Each optimiser has a feed for its hyperparameters. With clipping, stage 0's rank fetches the
/// gradients' norm. The channels are added to `requirements.dependencies`.
std::vector<pb::RankProgram> step_programs(StepRequirements& requirements,
                                           const pb::PipelineOptions& options,
                                           const pb::Optimizer& optimizer, const Owners& owners,
                                           const Layout& layout);

/// Has the ranks check, before the commit, that the gradients are finite and the count is not 0.
void add_checks(std::vector<pb::RankProgram>& programs, const StepRequirements& requirements,
                int replicas, const Owners& owners, const Layout& layout);

}  // namespace tugline
