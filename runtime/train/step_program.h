#pragma once

#include <vector>

#include "messages/pipeline.pb.h"
#include "runtime/compiler/partition/training_stages.h"
#include "runtime/train/replicas.h"

namespace tugline {

/// Has each micro-batch add its variable `count` to that total.
void add_up_counts(pb::Program& program, int count);

/// Has each micro-batch record which of the program's optional gradients it has.
void record_presences(pb::Program& program);

/// What all copies of a pipeline have in common.
struct StepContext {
  const pb::PipelineOptions& options;
  const pb::Optimizer& optimizer;
  const Owners& owners;
  const Layout& layout;
  const StatePlacement& placement;
};

/// Returns the work that each rank of one replica does once a step: before the passes, and from the
/// commit on. Each optimiser has a feed for its hyperparameters. With clipping, stage 0's rank
/// fetches the gradients' norm. The channels are added to `requirements.dependencies`, and the
/// buckets include the passes' `uses`. With `has_checks`, a step commits only if its gradients are
/// finite and its count is not 0.
std::vector<pb::RankProgram> step_programs(StepRequirements& requirements, ReplicaUses uses,
                                           const StepContext& context, int replica,
                                           bool has_checks);

}  // namespace tugline
